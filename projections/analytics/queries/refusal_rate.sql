-- For each label, the share of answered model calls that were refused or blocked for safety.
-- A call that failed, or has not ended, had no chance to refuse. Trials are left out, since some ask to be refused.
WITH counted AS (
    SELECT l.name AS label, l.value, COUNT(*) AS calls, COUNT(CASE WHEN c.refused THEN 1 END) AS refusals
    FROM runfold_calls AS c JOIN runfold_labels AS l ON l.run_id = c.run_id
    WHERE c.purpose = 'create' AND c.ended_at IS NOT NULL AND (c.refused OR c.state <> 'failed')
      AND SUBSTR(COALESCE(c.workflow, ''), 1, 5) <> 'eval:'
    GROUP BY l.name, l.value
)
SELECT label, value, calls, refusals, CAST(refusals AS DOUBLE PRECISION) / calls AS refusal_rate
FROM counted
ORDER BY refusals DESC, label, value

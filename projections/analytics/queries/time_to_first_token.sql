-- For each model, the median and the 95th percentile of the time to first output, by nearest rank.
-- Only streamed calls count, because the first output of any other is its whole reply.
-- Trials are left out, since a rehearsal's scripted replies bear a real model's name.
WITH ranked AS (
    SELECT provider, COALESCE(model, requested_model) AS model, ms_to_first_output AS ms,
           ROW_NUMBER() OVER (PARTITION BY provider, COALESCE(model, requested_model) ORDER BY ms_to_first_output) AS place,
           COUNT(*) OVER (PARTITION BY provider, COALESCE(model, requested_model)) AS calls
    FROM runfold_calls
    WHERE purpose = 'create' AND streamed AND ms_to_first_output IS NOT NULL
      AND SUBSTR(COALESCE(workflow, ''), 1, 5) <> 'eval:'
)
SELECT provider, model, calls,
       MIN(CASE WHEN place * 100 >= calls * 50 THEN ms END) AS p50_ms,
       MIN(CASE WHEN place * 100 >= calls * 95 THEN ms END) AS p95_ms
FROM ranked
GROUP BY provider, model, calls
ORDER BY provider NULLS LAST, model NULLS LAST

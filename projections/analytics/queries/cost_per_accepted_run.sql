-- What a tenant spent on a model, in all its runs, for each accepted run that used the model.
-- A run that used two models counts once under each, with that model's spend alone.
-- The row "(all)" is the tenant's whole spend over all its accepted runs.
WITH judged AS (
    SELECT run_id, tenant, cost_usd, unpriced_calls,
           CASE WHEN verdict = 'accepted' AND state = 'completed' THEN 1 END AS accepted
    FROM runfold_runs
),
by_model AS (
    SELECT run_id, model, SUM(cost_usd) AS cost_usd,
           COUNT(DISTINCT CASE WHEN cost_status <> 'priced' THEN call_id END) AS unpriced_calls
    FROM runfold_usage
    WHERE cost_status <> 'priced' OR cost_note IS NULL  -- A request that was no spend did not use its model.
    GROUP BY run_id, model
),
spend AS (
    SELECT 0 AS is_total, r.tenant, m.model, r.accepted, m.cost_usd, m.unpriced_calls
    FROM by_model AS m JOIN judged AS r ON r.run_id = m.run_id
    UNION ALL
    SELECT 1, tenant, '(all)', accepted, cost_usd, unpriced_calls FROM judged
),
summed AS (
    SELECT is_total, tenant, model, COUNT(*) AS runs, COUNT(accepted) AS accepted_runs,
           CASE WHEN SUM(cost_usd) > 0 OR SUM(unpriced_calls) = 0 THEN SUM(cost_usd) END AS cost_usd,
           CAST(SUM(unpriced_calls) AS BIGINT) AS unpriced_calls
    FROM spend
    GROUP BY is_total, tenant, model
)
SELECT tenant, model, runs, accepted_runs, cost_usd,
       cost_usd / NULLIF(accepted_runs, 0) AS usd_per_accepted_run,
       unpriced_calls,
       CASE WHEN unpriced_calls = 0 THEN 'priced' WHEN cost_usd IS NULL THEN 'unpriced' ELSE 'partly' END AS cost_status
FROM summed
ORDER BY tenant NULLS LAST, is_total, model NULLS LAST

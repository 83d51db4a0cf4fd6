-- In format 1 each finding of an incident holds a cost of its own, and the largest is the incident's.
-- In format 2 they hold shares, which add up to it.
UPDATE findings SET gpu_hours_lost = gpu_hours_lost * shared.largest / shared.total
FROM (
    SELECT incident, status, max(gpu_hours_lost) AS largest, sum(gpu_hours_lost) AS total
    FROM findings GROUP BY incident, status HAVING total > largest
) AS shared
WHERE findings.incident = shared.incident AND findings.status = shared.status;

ALTER TABLE evaluation_nodes ADD COLUMN timed_delay BIGINT; -- timed steps from the fault's start to the alarm
ALTER TABLE evaluation_nodes ADD COLUMN suspected BOOLEAN; -- a slow-rank finding had it among its suspects

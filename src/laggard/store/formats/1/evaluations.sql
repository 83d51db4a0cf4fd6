CREATE TABLE evaluations (
    id BIGINT NOT NULL,
    summary VARCHAR NOT NULL, -- JSON, as `evaluate --json` prints it
    stored_at TIMESTAMP NOT NULL DEFAULT (now() AT TIME ZONE 'UTC')
);

CREATE TABLE evaluation_nodes (
    evaluation BIGINT NOT NULL,
    detector VARCHAR NOT NULL,
    recording VARCHAR NOT NULL,
    job VARCHAR NOT NULL,
    attempt BIGINT NOT NULL,
    node VARCHAR NOT NULL,
    seconds DOUBLE,
    unhealthy BOOLEAN NOT NULL,
    fault VARCHAR,
    true_cause VARCHAR,
    cause_shown BOOLEAN,
    factor DOUBLE,
    first_step BIGINT,
    healthy_score DOUBLE,
    faulty_score DOUBLE,
    false_alarm BOOLEAN NOT NULL,
    alarm_step BIGINT,
    cause VARCHAR
);

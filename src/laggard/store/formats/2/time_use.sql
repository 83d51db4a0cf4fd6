ALTER TABLE jobs ADD COLUMN breakdown STRUCT(
    compute DOUBLE, input DOUBLE, gc DOUBLE, communication DOUBLE, waiting DOUBLE, other DOUBLE
);
ALTER TABLE jobs ADD COLUMN slowdown DOUBLE;
ALTER TABLE jobs ADD COLUMN goodput DOUBLE;
ALTER TABLE jobs ADD COLUMN lost_time STRUCT(
    restarts DOUBLE, repeated_steps DOUBLE, hangs DOUBLE, checkpoints DOUBLE, evaluation DOUBLE,
    stragglers DOUBLE, imbalance DOUBLE, input DOUBLE, other DOUBLE
);
ALTER TABLE jobs ADD COLUMN wall_seconds DOUBLE;
-- The attempt's own seconds, from which the three columns above follow for it and for later attempts.
ALTER TABLE jobs ADD COLUMN account STRUCT(
    training DOUBLE,
    lost STRUCT(
        restarts DOUBLE, repeated_steps DOUBLE, hangs DOUBLE, checkpoints DOUBLE, evaluation DOUBLE,
        stragglers DOUBLE, imbalance DOUBLE, input DOUBLE, other DOUBLE
    ),
    started_s DOUBLE, ended_s DOUBLE, first_step BIGINT, last_step BIGINT, unsaved DOUBLE
);

ALTER TABLE step_times ADD COLUMN phase VARCHAR;
ALTER TABLE step_times ADD COLUMN tokens BIGINT;
ALTER TABLE step_times ADD COLUMN compute_ns BIGINT;
ALTER TABLE step_times ADD COLUMN input_ns BIGINT;
ALTER TABLE step_times ADD COLUMN gc_ns BIGINT;
ALTER TABLE step_times ADD COLUMN communication_ns BIGINT;
ALTER TABLE step_times ADD COLUMN waiting_ns BIGINT;
ALTER TABLE step_times ADD COLUMN other_ns BIGINT;

CREATE TABLE rank_means (
    job VARCHAR NOT NULL,
    attempt BIGINT NOT NULL,
    rank BIGINT NOT NULL,
    own_ns BIGINT,
    factor DOUBLE
);

CREATE TABLE settings (
    job VARCHAR NOT NULL,
    attempt BIGINT NOT NULL,
    name VARCHAR NOT NULL,
    rank BIGINT NOT NULL,
    value VARCHAR
);

CREATE TABLE functions (
    job VARCHAR NOT NULL,
    attempt BIGINT NOT NULL,
    function VARCHAR NOT NULL,
    samples BIGINT,
    stored_at TIMESTAMP NOT NULL DEFAULT (now() AT TIME ZONE 'UTC')
);

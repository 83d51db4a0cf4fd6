-- Times that come from the data are UTC text, as in the JSON. `stored_at` is this machine's clock, in UTC.

CREATE TABLE jobs (
    job VARCHAR NOT NULL,
    attempt BIGINT NOT NULL,
    verdict VARCHAR NOT NULL,
    ranks BIGINT NOT NULL,
    nodes BIGINT NOT NULL,
    steps BIGINT NOT NULL,
    step_seconds DOUBLE,
    ended BOOLEAN NOT NULL,
    updated_at VARCHAR,
    late_rows BIGINT NOT NULL,
    stored_at TIMESTAMP NOT NULL DEFAULT (now() AT TIME ZONE 'UTC')
);

CREATE TABLE findings (
    id VARCHAR NOT NULL,
    revision BIGINT NOT NULL,
    status VARCHAR NOT NULL,
    incident VARCHAR NOT NULL,
    job VARCHAR NOT NULL,
    attempt BIGINT NOT NULL,
    kind VARCHAR NOT NULL,
    cause VARCHAR NOT NULL,
    nodes VARCHAR[] NOT NULL,
    ranks BIGINT[] NOT NULL,
    devices VARCHAR[] NOT NULL,
    links VARCHAR[] NOT NULL,
    suspects VARCHAR[] NOT NULL,
    inferred BOOLEAN NOT NULL,
    first_step BIGINT,
    detected_step BIGINT,
    last_step BIGINT,
    started_at VARCHAR,
    detected_at VARCHAR,
    updated_at VARCHAR,
    factor DOUBLE,
    job_slowdown DOUBLE,
    gpu_hours_lost DOUBLE,
    confidence DOUBLE,
    action VARCHAR NOT NULL,
    model VARCHAR NOT NULL,
    summary VARCHAR NOT NULL,
    evidence VARCHAR NOT NULL, -- JSON
    stored_at TIMESTAMP NOT NULL DEFAULT (now() AT TIME ZONE 'UTC')
);

-- What each replay, and each part of a stream, has read.
CREATE TABLE inputs (
    source VARCHAR NOT NULL,
    attempts VARCHAR[], -- those that a replay covered; null for a stream
    report VARCHAR NOT NULL -- JSON
);

-- The summaries have no primary keys: an index makes a bulk insert five times slower.

CREATE TABLE placements (
    job VARCHAR NOT NULL,
    attempt BIGINT NOT NULL,
    rank BIGINT NOT NULL,
    node VARCHAR,
    gpu BIGINT,
    gpu_uuid VARCHAR,
    nic VARCHAR,
    role VARCHAR
);

CREATE TABLE step_times (
    job VARCHAR NOT NULL,
    attempt BIGINT NOT NULL,
    step BIGINT NOT NULL,
    duration_ns BIGINT,
    end_ns BIGINT,
    stored_at TIMESTAMP NOT NULL DEFAULT (now() AT TIME ZONE 'UTC')
);

CREATE TABLE rank_windows (
    job VARCHAR NOT NULL,
    attempt BIGINT NOT NULL,
    first_step BIGINT NOT NULL,
    last_step BIGINT NOT NULL,
    rank BIGINT NOT NULL,
    node VARCHAR,
    own_ns BIGINT,
    wait_ns BIGINT,
    factor DOUBLE,
    stored_at TIMESTAMP NOT NULL DEFAULT (now() AT TIME ZONE 'UTC')
);

CREATE TABLE node_scores (
    job VARCHAR NOT NULL,
    attempt BIGINT NOT NULL,
    node VARCHAR NOT NULL,
    step BIGINT NOT NULL,
    rank BIGINT,
    score DOUBLE,
    features VARCHAR, -- JSON
    stored_at TIMESTAMP NOT NULL DEFAULT (now() AT TIME ZONE 'UTC')
);

CREATE TABLE traffic (
    job VARCHAR NOT NULL,
    attempt BIGINT NOT NULL,
    src_rank BIGINT NOT NULL,
    dst_rank BIGINT NOT NULL,
    connection VARCHAR NOT NULL,
    src VARCHAR,
    src_nic VARCHAR,
    dst VARCHAR,
    dst_nic VARCHAR,
    bytes BIGINT,
    path VARCHAR,
    stored_at TIMESTAMP NOT NULL DEFAULT (now() AT TIME ZONE 'UTC')
);

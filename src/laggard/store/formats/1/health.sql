-- The node lifecycle. A node without a row is healthy. `data` is the whole record, as JSON.
CREATE TABLE nodes (
    node VARCHAR NOT NULL,
    state VARCHAR NOT NULL,
    data VARCHAR NOT NULL
);

-- Who did what to a node, why and when. Rows are only ever added.
CREATE TABLE node_log (
    number BIGINT NOT NULL,
    time_s DOUBLE NOT NULL, -- Unix seconds
    who VARCHAR NOT NULL,
    event VARCHAR NOT NULL,
    reason VARCHAR NOT NULL,
    node VARCHAR NOT NULL,
    state VARCHAR,
    job VARCHAR NOT NULL,
    finding VARCHAR NOT NULL,
    alert VARCHAR NOT NULL,
    resolved BOOLEAN NOT NULL
);

-- One row of JSON each for the actions not yet carried out, and for the breaker, strikes and caps.
CREATE TABLE policy_state (
    part VARCHAR NOT NULL,
    data VARCHAR NOT NULL
);

-- The last line of the log that each webhook has had. A URL may hold a secret, so only its hash is kept.
CREATE TABLE webhook_cursors (
    webhook VARCHAR NOT NULL,
    number BIGINT NOT NULL
);

-- The latest measurements of nodes that passed a sweep: the fleet's own distribution.
CREATE TABLE sweep_measurements (
    test VARCHAR NOT NULL,
    setup VARCHAR NOT NULL,
    nodes VARCHAR[] NOT NULL,
    device VARCHAR NOT NULL,
    value DOUBLE NOT NULL
);

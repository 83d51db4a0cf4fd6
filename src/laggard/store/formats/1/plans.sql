-- `number` gives the order in which plans were stored. `head` is the rest of the plan, as JSON.
CREATE TABLE plans (
    id VARCHAR NOT NULL,
    number BIGINT NOT NULL,
    created_at VARCHAR NOT NULL,
    connections BIGINT NOT NULL,
    planned_seconds DOUBLE NOT NULL,
    ecmp_seconds DOUBLE NOT NULL,
    lower_bound_seconds DOUBLE NOT NULL,
    head VARCHAR NOT NULL
);

CREATE TABLE plan_flows (
    plan VARCHAR NOT NULL,
    position BIGINT NOT NULL,
    src VARCHAR NOT NULL,
    dst VARCHAR NOT NULL,
    bytes BIGINT NOT NULL,
    path VARCHAR[] NOT NULL,
    src_nic BIGINT NOT NULL,
    dst_nic BIGINT NOT NULL,
    job VARCHAR,
    source_port BIGINT,
    weight DOUBLE NOT NULL
);

CREATE TABLE plan_links (
    plan VARCHAR NOT NULL,
    position BIGINT NOT NULL,
    link VARCHAR,
    "start" VARCHAR,
    "end" VARCHAR,
    tier VARCHAR,
    gbps DOUBLE,
    nominal_gbps DOUBLE,
    ecmp_bytes DOUBLE,
    planned_bytes DOUBLE
);

CREATE TABLE exchanges (
    job VARCHAR NOT NULL,
    attempt BIGINT NOT NULL,
    finding VARCHAR NOT NULL,
    exchange VARCHAR NOT NULL,
    src_rank BIGINT NOT NULL,
    dst_rank BIGINT NOT NULL,
    src VARCHAR,
    src_nic VARCHAR,
    dst VARCHAR,
    dst_nic VARCHAR,
    weight DOUBLE,
    time_ns BIGINT,
    stored_at TIMESTAMP NOT NULL DEFAULT (now() AT TIME ZONE 'UTC')
);

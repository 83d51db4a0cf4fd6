-- How far the server has read. Written in the same transaction as the results that it covers.
CREATE TABLE offsets (
    topic VARCHAR NOT NULL,
    partition BIGINT NOT NULL,
    next_offset BIGINT NOT NULL
);

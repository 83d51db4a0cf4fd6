-- A server's own bookkeeping. Each row is written in the same transaction as the results that it covers.

-- How far the results topic has been read, and how far the workers said that they had read the telemetry.
CREATE TABLE offsets (
    topic_id VARCHAR NOT NULL,
    partition BIGINT NOT NULL,
    next_offset BIGINT NOT NULL,
    dead_letters BIGINT NOT NULL
);

-- When each job last sent telemetry, in Unix seconds on the server's clock.
CREATE TABLE heard (
    job VARCHAR NOT NULL,
    heard_s DOUBLE NOT NULL
);

-- Where `serve --follow` resumes: a part for each job, and two for counters and positions in files.
CREATE TABLE checkpoints (
    folder VARCHAR NOT NULL,
    job VARCHAR NOT NULL,
    state BLOB NOT NULL
);

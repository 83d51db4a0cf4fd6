-- The plans that a server made by itself, in order. `data` is JSON.
CREATE TABLE replans (
    number BIGINT NOT NULL,
    plan VARCHAR NOT NULL,
    data VARCHAR NOT NULL
);

-- Each label with the row of `node_scores` that it refers to, kept after that row has expired.
CREATE TABLE labelled_candidates (
    job VARCHAR NOT NULL,
    attempt BIGINT NOT NULL,
    node VARCHAR NOT NULL,
    features VARCHAR, -- JSON
    score DOUBLE,
    healthy BOOLEAN NOT NULL,
    time TIMESTAMP NOT NULL -- of the label, UTC
);

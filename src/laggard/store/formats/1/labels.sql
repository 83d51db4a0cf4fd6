-- What a sweep or an operator said of a node. Rows are only ever added.
CREATE TABLE labels (
    node VARCHAR NOT NULL,
    healthy BOOLEAN NOT NULL,
    source VARCHAR NOT NULL, -- sweep or operator
    reason VARCHAR NOT NULL,
    time TIMESTAMP NOT NULL -- UTC
);

-- What each destination of alerts has been told. `destination` is a hash of its URL, and `ledger` is JSON.
CREATE TABLE alerts (
    destination VARCHAR NOT NULL,
    ledger VARCHAR NOT NULL
);

-- What a person says of a finding. It outlasts the finding's row, which each revision and replay replaces.
CREATE TABLE reviews (
    finding VARCHAR NOT NULL,
    job VARCHAR NOT NULL,
    attempt BIGINT NOT NULL,
    review VARCHAR NOT NULL, -- acknowledged or wrong
    who VARCHAR NOT NULL,
    time VARCHAR, -- UTC text
    reason VARCHAR NOT NULL,
    -- What the detectors last said, for when the review is undone.
    status VARCHAR NOT NULL,
    action VARCHAR NOT NULL,
    gpu_hours_lost DOUBLE
);

-- The detectors' own verdict on each attempt that has a review.
CREATE TABLE detected_verdicts (
    job VARCHAR NOT NULL,
    attempt BIGINT NOT NULL,
    verdict VARCHAR NOT NULL
);

ALTER TABLE findings ADD COLUMN review VARCHAR;
ALTER TABLE findings ADD COLUMN reviewed_by VARCHAR;
ALTER TABLE findings ADD COLUMN reviewed_at VARCHAR;
ALTER TABLE findings ADD COLUMN review_reason VARCHAR;

-- The wrong finding that a label comes from. Such a label goes when its review is undone.
ALTER TABLE labels ADD COLUMN finding VARCHAR;

-- 'on', 'unconfirmed' after a restore, or 'revoked'.
ALTER TABLE tokens ADD COLUMN standing TEXT NOT NULL DEFAULT 'on';

-- The token that it was submitted with, directly or through other jobs. 0: it is not known.
ALTER TABLE jobs ADD COLUMN token INTEGER;
UPDATE jobs SET token = 0 WHERE state != 'INACTIVE';

-- From a restore until an admin confirms the job: the urgency that it then gets back.
ALTER TABLE jobs ADD COLUMN unconfirmed INTEGER;

CREATE INDEX jobs_ended_badly ON jobs (id) WHERE state = 'INACTIVE' AND result != 'COMPLETED';

-- Format 1 kept no amounts, so they are counted from the placement. An idset such as 0-3,8 is read
-- as [[0,3],[8]]. How large a part of its GPU a slice or a share was is lost: each counts as one.
UPDATE allocations SET
    cores = (
        SELECT total(json_extract(run.value, '$[1]') - json_extract(run.value, '$[0]'))
            + count(json_extract(run.value, '$[0]'))
        FROM json_each(CAST(placement AS TEXT)) AS node, json_each(
            '[[' || replace(replace(json_extract(node.value, '$.cores'), ',', '],['), '-', ',') || ']]'
        ) AS run
    ),
    gpus = (
        SELECT total(json_array_length(value, '$.gpus') + json_array_length(value, '$.mig'))
        FROM json_each(CAST(placement AS TEXT))
    )
WHERE cores IS NULL;

-- The jobs that did not complete, of the nested instances that are open, in order of their ends.
CREATE TABLE failures (
    instance INTEGER NOT NULL,
    job INTEGER NOT NULL,
    name TEXT NOT NULL,
    result TEXT NOT NULL,
    exit_code INTEGER NOT NULL,
    message TEXT NOT NULL,
    is_reaped INTEGER NOT NULL,
    is_acknowledged INTEGER NOT NULL,
    PRIMARY KEY (instance, job)
);

ALTER TABLE jobs ADD COLUMN memo BLOB; -- what the core needs of it after a restart, and no user

-- For fair order: each user's use in seconds of the whole cluster, as of `at`.
CREATE TABLE recent_use (user TEXT PRIMARY KEY, at REAL NOT NULL, used REAL NOT NULL) WITHOUT ROWID;
INSERT INTO recent_use
SELECT key, json_extract(value, '$[0]'), json_extract(value, '$[1]')
FROM json_each((SELECT CAST(value AS TEXT) FROM settings WHERE name = 'recent_use'));
DELETE FROM settings WHERE name = 'recent_use';

-- The tables of format 3. `format3.py` then fills them from the old ones, and drops those.

-- 'on', 'unconfirmed' after a restore, or 'revoked'.
ALTER TABLE tokens ADD COLUMN standing TEXT NOT NULL DEFAULT 'on';

DROP TABLE tags;
DROP INDEX jobs_active;
DROP INDEX jobs_running;
DROP INDEX jobs_finished;
DROP INDEX jobs_by_end;
DROP INDEX jobs_by_name;
DROP INDEX jobs_by_user;
DROP INDEX jobs_by_parent;
DROP INDEX jobs_by_queue;
ALTER TABLE jobs RENAME TO old_jobs;

-- What the jobs of one request share. Their ids run from `id` to `last`.
CREATE TABLE submissions (
    id INTEGER PRIMARY KEY,
    last INTEGER NOT NULL,
    user TEXT NOT NULL,
    uid INTEGER NOT NULL,
    urgency INTEGER NOT NULL,
    parent INTEGER NOT NULL, -- the job that owns their instance; 0 at the top
    token INTEGER, -- that they came with, directly or through other jobs. 0: it is not known.
    is_array INTEGER NOT NULL, -- whether it has `members`
    tags TEXT
);
CREATE INDEX submissions_by_user ON submissions (user);
CREATE INDEX submissions_by_parent ON submissions (parent) WHERE parent != 0;

CREATE TABLE tags (tag TEXT, submission INTEGER, PRIMARY KEY (tag, submission)) WITHOUT ROWID;

-- Every instance that a submission is in, at any depth.
CREATE TABLE nesting (
    owner INTEGER, submission INTEGER, PRIMARY KEY (owner, submission)
) WITHOUT ROWID;
CREATE INDEX nesting_by_submission ON nesting (submission); -- An owner may be deleted first.

-- What sets an array's jobs apart, for a stretch of them from job `id` on. `numbers` is a list with
-- an item for each. `parameters` is for a table of values: an object that has such a list a column.
CREATE TABLE members (id INTEGER PRIMARY KEY, numbers BLOB NOT NULL, parameters BLOB);

-- What the jobs of one jobspec share, and a query needs. It has the id of their row in `jobspecs`.
CREATE TABLE templates (
    id INTEGER PRIMARY KEY,
    last INTEGER NOT NULL,
    submission INTEGER NOT NULL,
    kind INTEGER NOT NULL, -- equal only for equal requests, so that a restart parses each once
    duration REAL NOT NULL,
    name TEXT NOT NULL,
    queue TEXT,
    terms BLOB -- those of its other attributes that are not the default
);
CREATE INDEX templates_by_name ON templates (name);
CREATE INDEX templates_by_queue ON templates (queue) WHERE queue IS NOT NULL;

-- What changes in a job's life. Copies to which nothing has happened share one row: it stands for
-- job `id` and the `more` that follow it, and has the default in every column that has one.
CREATE TABLE jobs (
    id INTEGER PRIMARY KEY,
    more INTEGER NOT NULL DEFAULT 0,
    jobspec INTEGER NOT NULL,
    state TEXT NOT NULL,
    t_submit REAL NOT NULL, -- It follows a step of the clock only while the job is active.
    attempt INTEGER NOT NULL DEFAULT 0,
    started INTEGER NOT NULL DEFAULT 0, -- in this attempt
    has_started INTEGER NOT NULL DEFAULT 0, -- in any
    result TEXT,
    status INTEGER,
    t_run REAL,
    t_inactive REAL,
    grant INTEGER, -- of this attempt
    node TEXT, -- with `rank`: where that is, if on one node
    rank INTEGER,
    deadline REAL, -- the end of its instance
    open_ranks TEXT,
    reason BLOB,
    notes BLOB,
    usage BLOB,
    memo BLOB, -- what the core needs of it after a restart, and no user
    retried INTEGER NOT NULL DEFAULT 0,
    urgency INTEGER, -- with `duration`: once it has been changed
    duration REAL,
    unheld_urgency INTEGER, -- the last that it had above 0, likewise
    unconfirmed INTEGER, -- from a restore until it is confirmed: the urgency that it then gets back
    ports BLOB -- of this attempt
);
CREATE INDEX jobs_by_state ON jobs (CASE state WHEN 'INACTIVE' THEN result ELSE state END);
CREATE INDEX jobs_by_end ON jobs (t_inactive) WHERE t_inactive IS NOT NULL;

-- What attempts were granted. `record` restores that after a restart, and `placement` is what users
-- are shown. A grant on one node leaves out which, so that many jobs can share it. The bits of an
-- id from 44 up are those of the ids of its jobs.
CREATE TABLE grants (
    id INTEGER PRIMARY KEY,
    nslots INTEGER NOT NULL,
    cores INTEGER NOT NULL,
    gpus REAL NOT NULL, -- a slice or a share is a fraction
    placement BLOB NOT NULL,
    record BLOB NOT NULL
);

ALTER TABLE attempts ADD COLUMN grant INTEGER;
ALTER TABLE attempts ADD COLUMN node TEXT;
ALTER TABLE attempts ADD COLUMN rank INTEGER;

-- An append is the lines that one commit adds to one job's event log, and has a number of its own.
-- A row of `events` now holds several, of which the last is `seq`. `jobs` lists their jobs, and the
-- byte 0x1e stands between their lines. A row of an earlier format is one append, and a bare id.
ALTER TABLE events RENAME COLUMN job TO jobs;
CREATE TABLE appends (job INTEGER, seq INTEGER, PRIMARY KEY (job, seq)) WITHOUT ROWID;

-- Whether the jobs' `dependency-add` lines are in `events`. Otherwise they follow from this row.
ALTER TABLE dependencies ADD COLUMN is_logged INTEGER NOT NULL DEFAULT 1;

-- The jobs of a request are consecutive, so their count names them.
ALTER TABLE idempotency RENAME COLUMN jobs TO count;
UPDATE idempotency SET count = json_array_length(CAST(count AS TEXT));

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

-- An on-end job, and the jobs from `first` to `last` that it waits for. `worst` stands for the
-- results of those of them that have been deleted.
CREATE TABLE on_end (
    job INTEGER PRIMARY KEY, first INTEGER NOT NULL, last INTEGER NOT NULL, worst INTEGER NOT NULL
);
CREATE INDEX on_end_by_first ON on_end (first);

-- For fair order: each user's use in seconds of the whole cluster, as of `at`.
CREATE TABLE recent_use (user TEXT PRIMARY KEY, at REAL NOT NULL, used REAL NOT NULL) WITHOUT ROWID;
INSERT INTO recent_use
SELECT key, json_extract(value, '$[0]'), json_extract(value, '$[1]')
FROM json_each((SELECT CAST(value AS TEXT) FROM settings WHERE name = 'recent_use'));
DELETE FROM settings WHERE name = 'recent_use';

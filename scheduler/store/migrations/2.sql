-- Nodes that have joined through an agent. `position` keeps their ranks across restarts.
CREATE TABLE nodes (
    name TEXT PRIMARY KEY,
    position INTEGER NOT NULL,
    inventory BLOB NOT NULL,
    address TEXT NOT NULL
);

ALTER TABLE jobs ADD COLUMN parent INTEGER; -- the job that owns its instance; NULL at the top
ALTER TABLE jobs ADD COLUMN queue TEXT;
ALTER TABLE jobs ADD COLUMN terms BLOB; -- those of its other terms that are not the default
ALTER TABLE jobs ADD COLUMN retried INTEGER NOT NULL DEFAULT 0;
ALTER TABLE jobs ADD COLUMN first_urgency INTEGER; -- as submitted, once it has been changed
ALTER TABLE jobs ADD COLUMN unheld_urgency INTEGER; -- the last that it had above 0, likewise
CREATE INDEX jobs_by_parent ON jobs (parent) WHERE parent IS NOT NULL;
CREATE INDEX jobs_by_queue ON jobs (queue) WHERE queue IS NOT NULL;

-- All NULL in rows of format 1.
ALTER TABLE allocations ADD COLUMN cores INTEGER;
ALTER TABLE allocations ADD COLUMN gpus REAL; -- a slice or a share is a fraction
ALTER TABLE allocations ADD COLUMN deadline REAL; -- the end of its instance

-- Attempts after which the job was queued again. Its last attempt is its row in `jobs`.
CREATE TABLE attempts (
    job INTEGER NOT NULL,
    attempt INTEGER NOT NULL,
    t_run REAL NOT NULL,
    t_end REAL NOT NULL,
    status INTEGER,
    result TEXT NOT NULL,
    reason BLOB NOT NULL,
    PRIMARY KEY (job, attempt)
) WITHOUT ROWID;
CREATE INDEX attempts_by_end ON attempts (t_end);

-- What the jobs of a jobspec wait for, with references resolved: a list of [scheme, value].
CREATE TABLE dependencies (jobspec INTEGER PRIMARY KEY, list BLOB NOT NULL);

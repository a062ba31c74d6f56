CREATE TABLE settings (name TEXT PRIMARY KEY, value) WITHOUT ROWID;

-- Copies of a job have consecutive ids and share one row, which has the id of the first.
CREATE TABLE jobspecs (id INTEGER PRIMARY KEY, summary BLOB NOT NULL, document BLOB NOT NULL);

CREATE TABLE jobs (
    id INTEGER PRIMARY KEY,
    jobspec INTEGER NOT NULL,
    kind INTEGER NOT NULL, -- equal only for equal requests, so that a restart parses each once
    duration REAL NOT NULL,
    name TEXT NOT NULL,
    user TEXT NOT NULL,
    uid INTEGER NOT NULL,
    urgency INTEGER NOT NULL,
    copy INTEGER,
    tags BLOB,
    t_submit REAL NOT NULL,
    state TEXT NOT NULL DEFAULT 'SCHED',
    attempt INTEGER NOT NULL DEFAULT 0,
    started INTEGER NOT NULL DEFAULT 0,
    open_ranks TEXT,
    t_run REAL,
    t_inactive REAL,
    status INTEGER,
    result TEXT,
    reason BLOB,
    notes BLOB,
    usage BLOB
);
CREATE INDEX jobs_active ON jobs (id) WHERE state != 'INACTIVE';
CREATE INDEX jobs_running ON jobs (id) WHERE state IN ('RUN', 'CLEANUP');
CREATE INDEX jobs_finished ON jobs (id) WHERE state = 'INACTIVE';
CREATE INDEX jobs_by_end ON jobs (t_inactive) WHERE t_inactive IS NOT NULL;
CREATE INDEX jobs_by_name ON jobs (name);
CREATE INDEX jobs_by_user ON jobs (user);

-- `record` restores the grant after a restart; `placement` is what users are shown.
CREATE TABLE allocations (
    job INTEGER NOT NULL,
    attempt INTEGER NOT NULL,
    nslots INTEGER NOT NULL,
    record BLOB NOT NULL,
    placement BLOB NOT NULL,
    PRIMARY KEY (job, attempt)
) WITHOUT ROWID;

CREATE TABLE tags (tag TEXT, job INTEGER, PRIMARY KEY (tag, job)) WITHOUT ROWID;

-- A row holds the event log lines of one commit; a job's first lines follow from its row in `jobs`.
-- AUTOINCREMENT never gives a number out twice.
CREATE TABLE events (seq INTEGER PRIMARY KEY AUTOINCREMENT, job INTEGER NOT NULL, lines BLOB NOT NULL);
CREATE INDEX events_by_job ON events (job);

CREATE TABLE idempotency (
    first_job INTEGER PRIMARY KEY,
    user TEXT NOT NULL,
    key TEXT NOT NULL,
    digest BLOB NOT NULL,
    jobs BLOB NOT NULL,
    UNIQUE (user, key)
);

CREATE TABLE tokens (
    id INTEGER PRIMARY KEY AUTOINCREMENT,
    digest BLOB NOT NULL UNIQUE,
    user TEXT NOT NULL,
    uid INTEGER NOT NULL, -- whom its jobs ran as when it was made
    role TEXT NOT NULL,
    label TEXT,
    t_created REAL NOT NULL,
    t_expires REAL
);

-- `gpu` is a UUID or a PCI address, or empty for the whole node.
CREATE TABLE drains (node TEXT, gpu TEXT, why TEXT NOT NULL, PRIMARY KEY (node, gpu)) WITHOUT ROWID;

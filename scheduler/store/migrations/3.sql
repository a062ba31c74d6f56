-- 'on', 'unconfirmed' after a restore, or 'revoked'.
ALTER TABLE tokens ADD COLUMN standing TEXT NOT NULL DEFAULT 'on';

-- The token that it was submitted with, directly or through other jobs. 0: it is not known.
ALTER TABLE jobs ADD COLUMN token INTEGER;
UPDATE jobs SET token = 0 WHERE state != 'INACTIVE';

-- From a restore until an admin confirms the job: the urgency that it then gets back.
ALTER TABLE jobs ADD COLUMN unconfirmed INTEGER;

CREATE INDEX jobs_ended_badly ON jobs (id) WHERE state = 'INACTIVE' AND result != 'COMPLETED';

-- The jobs that did not complete, of the nested instances that are open.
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
) WITHOUT ROWID;

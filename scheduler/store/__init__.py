"""Jobs on disk, in SQLite. All SQL is here, and `store.Store` opens the whole.

database, migrations/    the connection, transactions and formats
reserve, health          a full disk, and a deleted, moved or restored file
backup                   making a copy
timebase                 a step of the wall clock
writer, reader, codec    jobs' rows, in and out
jobspecs, tokens, nodes  what else is kept
feed, usage, ended       queries over many jobs
"""

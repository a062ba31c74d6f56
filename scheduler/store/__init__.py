"""Jobs on disk, in SQLite. All SQL is here, and `store.Store` opens the whole.

database, migrations/    the connection, transactions and formats
reserve, health          a full disk, and a deleted, moved or restored file
backup                   making a copy
timebase                 a step of the wall clock
writer, reader, codec    jobs, in and out
rows, appends, grants    runs of copies; event logs; what attempts held
jobspecs, tokens, nodes  what else is kept
search, feed             listings, and the stream of events
usage, ended             what jobs have used, and their removal
"""

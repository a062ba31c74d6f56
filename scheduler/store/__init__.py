"""Jobs on disk, in SQLite: `database` opens the file, `writer` changes it, `reader` queries it."""

"""The data that the scheduler's parts share. It imports nothing of theirs, and does no I/O."""

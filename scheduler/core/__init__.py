"""What becomes of jobs and instances. It reads no clock and does no I/O; start at `core`."""

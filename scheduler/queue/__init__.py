"""The queue: `line` keeps waiting jobs in order, and `planner` decides which of them start."""

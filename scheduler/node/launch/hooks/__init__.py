"""Launch hooks, each of which adds one concern to a plan. `NodeRuntime` lists them in order."""

"""The agent, which makes this machine a node of a daemon elsewhere."""

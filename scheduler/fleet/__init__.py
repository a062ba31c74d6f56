"""Other machines: the agent on each, and the hub through which the daemon drives them."""

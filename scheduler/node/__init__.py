"""What runs jobs on a node."""

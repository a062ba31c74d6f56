"""Launch hooks: each adds one concern to a plan, such as containers, MPS or PMI."""

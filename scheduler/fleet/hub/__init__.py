"""The daemon's side of its agents."""

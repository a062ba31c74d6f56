"""Turns a launch into plans: `layout` splits it, and each node makes a `plan` for its shepherd."""

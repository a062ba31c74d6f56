"""Nodes, as the daemon drives them: its own, and other machines through an agent on each.

`hub/` runs in the daemon and `agent/` on the other machines. They share only what is here:
`protocol` declares their messages, `link` puts those in frames, and `transport` carries the frames.
`spool` sends on parts' output, and `relay` carries tasks' connections.
"""

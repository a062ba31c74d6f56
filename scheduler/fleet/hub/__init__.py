"""The daemon's side of its nodes.

`router` sends each part to its node's handle in `nodes`, and `output` joins what the parts print.
`hub` keeps the agents' sessions, `membership` records their nodes, and
`neighbours` divides a machine among its nodes. News of a node reaches the core through `updater`.
"""

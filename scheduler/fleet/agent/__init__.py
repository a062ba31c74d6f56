"""An agent: this machine as a node of a daemon elsewhere.

`session` stays in touch with the daemon, and `agent` carries out what it says.
"""

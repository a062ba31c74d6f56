"""An agent: this machine as a node of a daemon elsewhere.

`session` stays in touch with the daemon that `connector` finds, and `agent` carries out what it
says. `worker` runs the parts, `task_socket` takes their requests, and `state` outlasts a restart.
"""

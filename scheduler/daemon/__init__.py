"""The core at work, with a store and nodes. `scheduler/runtime.py` assembles all this.

daemon                              the turn: decide, commit, act
admission, ingest                   submissions on their way in
command_writer, placement           the core's decisions on their way to the store
launcher, barriers, job_tokens      and to the nodes
output_files, retention             what follows a job's end
recovery, confirmations             after a restart, and after a restore
metrics, event_logging              what operators see
"""

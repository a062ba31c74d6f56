"""The daemon's use cases. Each takes a caller and returns a view, and none knows of HTTP.

bundle         all the services of one daemon, which `runtime` builds
permissions    who is asking, and which jobs and instances they may have
queries        the parameters of requests
errors         the ways in which a service refuses
limits         what clients may take of the daemon
subscriptions  the requests that follow the store

access         tokens, and whom a token or a uid stands for
submissions    submitting jobs, and asking whether they would fit
jobs           one job at a time, and its kept output (with `job_view`)
selections     many jobs at once, by id or by tag
queues         named queues, and usage
nodes          an instance's hardware (with `listing`)
events         streams of events
operations     backups, and `metrics`
page           what only the web page asks for
"""

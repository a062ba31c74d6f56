"""The daemon's use cases. Each takes a caller and returns a view, and none knows of HTTP.

bundle     all the services of one daemon, which `runtime` builds
caller     who is asking
errors     the ways in which a service refuses
limits     what clients may take of the daemon
lookup     the job or instance that a request names, if its caller may have it
access     tokens, and the caller that a token or a uid stands for
"""

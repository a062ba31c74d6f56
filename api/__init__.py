"""Every way in: the REST server, its client and the command line."""

"""A stand-in for the `flux` command, inside instances that Flux's jobspecs ask for."""

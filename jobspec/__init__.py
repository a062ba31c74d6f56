"""Flux's formats: jobspec, R, idset, hostlist, durations, constraints and job ids."""

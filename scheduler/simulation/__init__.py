"""Replaying recorded jobs through the daemon's own core, on a clock that jumps.

trace                       the jobs to replay, and those that were left out
files, swf, history         where they come from
replay                      one trace under one policy: when and where each job ran
study                       several policies side by side: waits, slowdown and utilisation
"""

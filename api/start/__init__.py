"""`skerry start`: a private instance on whatever a launcher has granted.

Rank 0 is the `leader`, and any other a `follower`. They meet and talk as `peers`,
and each makes an `offer` of its part of the `allocation`. A `session` runs the command.
"""

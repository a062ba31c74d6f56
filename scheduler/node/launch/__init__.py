"""Turns a launch into the plan that a shepherd carries out.

The daemon `split`s a job by its `layout`. Each node then makes a `plan`, and applies the `hooks`.
"""

"""The commands, grouped by concept. Only the module of the chosen command is imported.

A command is the function of its name. It adds its arguments to a parser, and returns the function
that carries the command out.
"""

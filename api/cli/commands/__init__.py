"""The commands, grouped by concept. Only the module of the chosen command is imported.

A command is the function of its name, with its arguments in the decorator `command`.
"""

"""The one HTTP client, on the standard library alone. `skerry.api` exports its public names.

address -> transport -> rest -> events, results -> public -> executor

The replies' types are imported only for type checking: at run time they are plain dicts.
"""

"""Plug-ins through which workflow tools submit to Skerry."""

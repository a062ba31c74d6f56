"""Fluxion's JSON Graph Format: `tree` and `reader` read it, and `writer` writes it."""

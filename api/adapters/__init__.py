"""Adapters through which workflow tools submit to Skerry.

maestro, snakemake, psij, dask   one for each tool
hooks/                           the files that the tools find; installed in the tools' own places
common                           what the adapters share

The first three tools load their adapter on every start, for all their users. So those modules
import only the tool, and load the rest of Skerry when a job is submitted.
"""

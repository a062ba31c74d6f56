"""Installed by Skerry, for `snakemake --executor skerry`."""

from skerry.api.adapters.snakemake import Executor, ExecutorSettings, common_settings

__all__ = ["Executor", "ExecutorSettings", "common_settings"]

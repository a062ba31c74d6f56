"""Installed by Skerry, for `JobExecutor.get_instance("skerry")`."""

from packaging.version import Version
from psij.descriptor import Descriptor

__PSI_J_EXECUTORS__ = [
    Descriptor(
        name="skerry",
        nice_name="Skerry",
        version=Version("0.1.0"),
        cls="skerry.api.adapters.psij.SkerryJobExecutor",
    )
]

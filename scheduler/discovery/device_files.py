"""The files in /dev that CUDA needs. A fresh boot may lack them until something asks."""

import os
import re
from collections.abc import Sequence

from skerry.scheduler.discovery.host import Host, text
from skerry.scheduler.model.inventory import Gpu

_CONTROL_MINOR = 255


def mend(host: Host, gpus: Sequence[Gpu]) -> list[str]:
    """Have nvidia-modprobe make what is missing. Return a warning about what still is."""
    if modprobe := host.which("nvidia-modprobe"):
        for name, arguments in _needed(host, gpus).items():
            if not _exists(host, name) and host.run([modprobe, *arguments]).failure:
                break
    return lacking(host, gpus)


def lacking(host: Host, gpus: Sequence[Gpu]) -> list[str]:
    """Return a warning if any device file is missing."""
    needed = _needed(host, gpus)
    missing = [name for name in needed if not _exists(host, name)]
    if not missing:
        return []
    return [
        f"missing device files: {', '.join(missing)}. CUDA creates them if it may; if GPU jobs "
        f"fail, run `nvidia-modprobe {' '.join(needed[missing[0]])}` or any CUDA program as root"
    ]


def _exists(host: Host, name: str) -> bool:
    return os.access(host.path(name), os.F_OK)


def _needed(host: Host, gpus: Sequence[Gpu]) -> dict[str, list[str]]:
    """Return each file that CUDA needs, with the arguments that make it."""
    gpus = [gpu for gpu in gpus if gpu.vendor == "nvidia"]
    if not gpus or _exists(host, "/dev/dxg"):  # WSL reaches its GPUs through that file alone
        return {}
    needed = {"/dev/nvidia-uvm": ["-u", "-c", "0"], "/dev/nvidiactl": ["-c", str(_CONTROL_MINOR)]}
    listed = text(host.path("/proc/driver/nvidia-caps/mig-minors"))
    minors = dict(re.findall(r"(\S+) (\d+)", listed))
    for gpu in gpus:
        if gpu.minor is not None:
            needed[f"/dev/nvidia{gpu.minor}"] = ["-c", str(gpu.minor)]
        for mig in gpu.slices:
            instance = f"gi{mig.gpu_instance}"
            for path in (instance, f"{instance}/ci{mig.compute_instance}"):
                if minor := minors.get(f"gpu{gpu.minor}/{path}/access"):
                    access = f"/proc/driver/nvidia/capabilities/gpu{gpu.minor}/mig/{path}/access"
                    needed[f"/dev/nvidia-caps/nvidia-cap{minor}"] = ["-f", access]
    return needed

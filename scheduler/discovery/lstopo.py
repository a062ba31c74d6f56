"""This machine, as hwloc's lstopo sees it."""

from pathlib import Path

from skerry.jobspec.idset import encode
from skerry.scheduler.discovery import hwloc
from skerry.scheduler.discovery.hardware import DiscoveryError, Hardware
from skerry.scheduler.discovery.host import Host

# NVIDIA's GPUs come from our own probe, and the GL backend would connect to X displays.
_COMPONENTS = "-cuda,-nvml,-gl"


def read(host: Host) -> Hardware | None:
    """None if it is not installed. Raises DiscoveryError if it fails."""
    program = host.which("lstopo-no-graphics") or host.which("lstopo")
    if program is None:
        return None
    # Every release knows --whole-system; its newer name is --disallowed.
    outcome = host.run([program, "--whole-system", "--of", "xml", "-"], _environment(host))
    if outcome.failure:
        raise DiscoveryError(f"it {outcome.failure}")
    hardware = hwloc.read(outcome.output)
    if missed := host.affinity - hardware.cpus:
        raise DiscoveryError(f"it does not list CPUs {encode(missed)}, on which Skerry may run")
    return hardware


def _environment(host: Host) -> dict[str, str]:
    # HWLOC_XMLFILE, HWLOC_SYNTHETIC and others make it describe another machine.
    environ = {
        name: value
        for name, value in host.environ.items()
        if name == "HWLOC_PLUGINS_PATH" or not name.startswith("HWLOC_")
    }
    if host.root == Path("/"):
        return environ | {"HWLOC_COMPONENTS": _COMPONENTS}
    return environ | {"HWLOC_COMPONENTS": "linux,stop", "HWLOC_FSROOT": str(host.root)}

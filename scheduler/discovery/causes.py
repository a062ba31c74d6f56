"""Every reason for which discovery leaves something out."""

from skerry.scheduler.discovery.hardware import Cause
from skerry.scheduler.model.inventory import Vendor

ABSENT = Cause("outside the cpuset, or offline")
OFFLINE = Cause("offline", "see `lscpu --all --extended`")
CPUSET = Cause("outside the cpuset", "widen the cpuset of the container, service or batch job")
ISOLATED = Cause("isolated by isolcpus", "pass --use-isolated to schedule on them")
AFFINITY = Cause(
    "outside the affinity mask", "start Skerry without taskset or a launcher's binding"
)
RESERVED = Cause("reserved by --reserve-cpus")
QUOTA = Cause("beyond the CPU quota", "raise the cgroup's quota (docker --cpus, CPUQuota=)")

PROHIBITED = Cause("in the prohibited compute mode", "allow it with `nvidia-smi -c DEFAULT`")
NO_SLICES = Cause(
    "in MIG mode with no slices", "create slices with `nvidia-smi mig -cgi PROFILE -C`"
)
LOST = Cause("lost by the driver", "look for Xid 79 in `dmesg`, and reboot")
DENIED = Cause(
    "not open to this process", "check the permissions of /dev/nvidia* and the devices cgroup"
)
AMD_DENIED = Cause(
    DENIED.why, "check the permissions of /dev/kfd and /dev/dri/renderD*, and the devices cgroup"
)
_CAPABILITIES = "check the permissions of /dev/nvidia-caps/* and the devices cgroup"
UNREADABLE_SLICE = Cause("not open to this process", _CAPABILITIES)
UNREADABLE_SLICES = Cause("in MIG mode with no slice open to this process", _CAPABILITIES)
DISPLAY = Cause("meant for the display")
FOREIGN = Cause("not made by NVIDIA or AMD")

FAILING = "failing"
NOT_DISCOVERED = "on the PCI bus but not discovered"
RECORDING_ADVICE: dict[Vendor, str] = {
    "nvidia": "check that the NVIDIA driver is loaded (`nvidia-smi`), and record with "
    "`skerry discover --json` or an hwloc built with CUDA or NVML support",
    "amd": "check that ROCm works (`rocm-smi`) and that hwloc is built with RSMI support",
}
NVIDIA_ADVICE = (
    "check that the NVIDIA driver is loaded (`nvidia-smi`) and, in a container, "
    "that it was given the GPUs"
)


def failing(message: str) -> Cause:
    return Cause(f"{FAILING} ({message})", "see `nvidia-smi` and `dmesg`")


def hidden_by(variable: str) -> Cause:
    return Cause(f"hidden by {variable}", f"start Skerry with {variable} unset")

"""The machine as a daemon started from this shell would find it."""

from collections.abc import Iterator

from skerry.api.doctor import Finding, Status
from skerry.api.text import counted
from skerry.jobspec import idset
from skerry.scheduler.discovery import causes, hwloc, machine
from skerry.scheduler.discovery.hardware import DiscoveryError
from skerry.scheduler.discovery.host import Host, text
from skerry.scheduler.discovery.recording import explain
from skerry.scheduler.graph.source import ClusterSource
from skerry.scheduler.model.inventory import Exclusion, Inventory

# Somebody chose these. Any other exclusion of a GPU is a fault.
_CHOSEN = (causes.DISPLAY.why, causes.FOREIGN.why, "hidden by ")


def check(host: Host, source: ClusterSource) -> tuple[list[Finding], Inventory | None]:
    try:
        inventory = machine.discover(
            reserve_cpus=source.reserve_cpus,
            use_isolated=source.use_isolated,
            host=host,
            mends=False,
        )
    except DiscoveryError as error:
        advice = "mend that; until then `skerry serve` does not start"
        return [Finding("discovery", "problem", str(error), advice)], None
    findings = [_hwloc(host), *_isolation(inventory), *_driver(host, inventory), *_gpus(inventory)]
    for warning in inventory.warnings:
        if "lstopo failed" not in warning:
            advice = "see docs/discovery.md; `skerry discover` shows what is used meanwhile"
            findings.append(Finding("discovery", "warning", warning, advice))
    return findings, inventory


def _hwloc(host: Host) -> Finding:
    try:
        hardware = hwloc.run_lstopo(host)
    except DiscoveryError as error:
        message = f"lstopo is installed, but {error}, so the topology comes from sysfs"
        advice = "run `lstopo --of xml -` to see why, and upgrade or remove that hwloc"
        return Finding("hwloc", "warning", message, advice)
    if hardware is None:
        advice = "install hwloc (hwloc-nox on Debian) if cores must be numbered exactly as by Flux"
        return Finding("hwloc", "note", "there is no lstopo; the topology comes from sysfs", advice)
    sockets = counted(len({core.package for core in hardware.cores}), "socket")
    return Finding(
        "hwloc", "ok", f"lstopo finds {counted(len(hardware.cores), 'core')} in {sockets}"
    )


def _isolation(inventory: Inventory) -> Iterator[Finding]:
    cpus = idset.encode(cpu for core in inventory.cores for cpu in core.cpus)
    usable = f"jobs get {counted(len(inventory.cores), 'core')} (CPUs {cpus})"
    excluded = [each for each in inventory.excluded if each.resource in ("core", "cpu")]
    yield Finding("isolation", "ok", usable if excluded else f"{usable}; none is excluded")
    for each in excluded:
        status: Status = "note" if each.advice else "ok"
        yield Finding("isolation", status, explain(each, inventory), each.advice)


def _driver(host: Host, inventory: Inventory) -> Iterator[Finding]:
    if inventory.nvidia_driver:
        yield Finding("driver", "ok", f"NVIDIA {inventory.nvidia_driver} answers through NVML")
        if inventory.one_slice_per_process and any(gpu.slices for gpu in inventory.gpus):
            message = "this driver shows a process one MIG slice at most"
            yield Finding("driver", "note", message, "upgrade to R570, if a task needs several")
    elif text(host.path("/proc/driver/nvidia/version")):
        message = "NVIDIA's kernel module is loaded, but NVML does not answer"
        advice = (
            "run `nvidia-smi`; install the libnvidia-ml of the module's version, or reboot after "
            "an upgrade; in a container, ask for the GPUs (docker run --gpus all)"
        )
        yield Finding("driver", "warning", message, advice)
    if any(gpu.vendor == "amd" for gpu in inventory.gpus):
        yield Finding("driver", "ok", "AMD's driver reports its GPUs")


def _gpus(inventory: Inventory) -> Iterator[Finding]:
    excluded = [each for each in inventory.excluded if each.resource in ("gpu", "mig")]
    if whole := [gpu for gpu in inventory.gpus if not gpu.mig_mode]:
        models = ", ".join(dict.fromkeys(gpu.model or "unknown model" for gpu in whole))
        yield Finding("gpus", "ok", f"jobs get {counted(len(whole), 'GPU')}: {models}")
    if slices := [piece.profile for gpu in inventory.gpus for piece in gpu.slices]:
        profiles = ", ".join(dict.fromkeys(slices))
        yield Finding("gpus", "ok", f"jobs get {counted(len(slices), 'MIG slice')}: {profiles}")
    if not inventory.gpus and not excluded:
        yield Finding("gpus", "ok", "the machine has none, and so needs no driver")
    yield from (_excluded_gpus(each, inventory) for each in excluded)


def _excluded_gpus(exclusion: Exclusion, inventory: Inventory) -> Finding:
    message = explain(exclusion, inventory).removesuffix(f": {exclusion.advice}")
    status: Status = "note" if exclusion.why.startswith(_CHOSEN) else "warning"
    return Finding("gpus", status if exclusion.advice else "ok", message, exclusion.advice)

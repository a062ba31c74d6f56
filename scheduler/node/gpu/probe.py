"""A program that keeps NVML open. For each line that it reads, it prints a look at every GPU.

The line lists the GPUs that are shared, by UUID. It says at once when more of their memory is
taken, and when any GPU has an Xid error. Each GPU is asked in a thread of its own, so one that
hangs hides no other; the argument is how many seconds it gets.
"""

import contextlib
import json
import os
import sys
import threading
import time
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from functools import cache
from queue import SimpleQueue
from statistics import fmean
from typing import Any

import pynvml

from skerry.scheduler.discovery import nvml_probe
from skerry.scheduler.discovery.nvml_probe import UNSUPPORTED, Report, described, optional

_RECOVERY_ACTION = 230  # a field that older versions of pynvml have no name for
_XID_WAIT_MILLISECONDS = 1000
_POLL_SECONDS = 0.02
_GROWTH = 64 << 20  # bytes; less waits for the next look
_SAMPLE_MICROSECONDS = 900_000  # The driver may have taken no sample in a shorter time.


class _Gpu:
    def __init__(self, index: int, events: object) -> None:
        self.handle: Any = None
        self.uuid: str | None = None  # kept, since a GPU that is lost no longer tells
        self._index, self._events = index, events
        self._is_registered = False
        self._sampled_until = self._sampled_at = time.time_ns() // 1000
        self._rates: dict[int, list[int]] | None = None  # by pid
        self._used = 0  # bytes: the least since it last grew

    def has_grown(self) -> bool:
        try:
            used: int = pynvml.nvmlDeviceGetMemoryInfo(self.handle).used
        except pynvml.NVMLError:
            return False
        has_grown = used > self._used + _GROWTH
        self._used = used if has_grown else min(used, self._used)
        return has_grown

    def look(self) -> Report:
        try:
            self.handle = self.handle or pynvml.nvmlDeviceGetHandleByIndex(self._index)
            self.uuid = self.uuid or pynvml.nvmlDeviceGetUUID(self.handle)
            return {"uuid": self.uuid, "no_xids": self._register(), **self._state()}
        except pynvml.NVMLError as error:
            return {"uuid": self.uuid, **described(error)}

    def _register(self) -> str | None:
        """Register for its Xid errors. Returns why that failed, unless it has none to offer."""
        try:
            if self._events and not self._is_registered:
                kinds = pynvml.nvmlEventTypeXidCriticalError
                pynvml.nvmlDeviceRegisterEvents(self.handle, kinds, self._events)
        except pynvml.NVMLError as error:
            if error.value not in UNSUPPORTED:
                return str(described(error)["message"])
        self._is_registered = True
        return None

    def _state(self) -> Report:
        fields = optional("FieldValues", self.handle, [_RECOVERY_ACTION])
        state = {
            "recovery": fields[0].value.uiVal if fields and fields[0].nvmlReturn == 0 else 0,
            "compute_mode": optional("ComputeMode", self.handle),
            "mig_mode": nvml_probe.is_in_mig_mode(self.handle),
        }
        if state["mig_mode"]:
            # Handles are reused after a repartition, so none is kept.
            handles = nvml_probe.slice_handles(self.handle)
            return state | {"slices": [_slice(each) for each in handles if each is not None]}
        if processes := _processes(self.handle):
            self._add_utilisation(processes)
        rates = optional("UtilizationRates", self.handle)
        return state | {"processes": processes, "utilisation": rates and rates.gpu}

    def _add_utilisation(self, processes: list[Report]) -> None:
        now = time.time_ns() // 1000
        if not self._rates or abs(now - self._sampled_at) > _SAMPLE_MICROSECONDS:
            self._rates, self._sampled_at = self._sample(now), now
        if self._rates is not None:
            for process in processes:
                process["utilisation"] = fmean(self._rates.get(process["pid"], [0]))

    def _sample(self, now: int) -> dict[int, list[int]] | None:
        # After a step backwards, no sample would be newer than the last.
        self._sampled_until = min(self._sampled_until, now)
        try:
            samples = pynvml.nvmlDeviceGetProcessUtilization(self.handle, self._sampled_until)
        except pynvml.NVMLError as error:
            return {} if error.value == pynvml.NVML_ERROR_NOT_FOUND else None  # All were idle.
        by_pid = defaultdict(list)
        for sample in samples:
            by_pid[sample.pid].append(sample.smUtil)
            self._sampled_until = max(self._sampled_until, sample.timeStamp)
        return by_pid


def _slice(handle: object) -> Report:
    report = nvml_probe.slice_names(handle) | {"processes": None}
    with contextlib.suppress(pynvml.NVMLError):  # It may be closed to us, or just destroyed.
        report["processes"] = _processes(handle)
    return report


def _processes(handle: object) -> list[Report] | None:
    if (computing := _running("Compute", handle)) is None:
        return None
    drawing: dict[int, int | None] = {}
    with contextlib.suppress(pynvml.NVMLError):
        computing |= _running("MPSCompute", handle) or {}
    with contextlib.suppress(pynvml.NVMLError):
        drawing = _running("Graphics", handle) or {}
    return [
        {"pid": pid, "memory": memory, "computes": pid in computing, "draws": pid in drawing}
        for pid, memory in (drawing | computing).items()
    ]


def _running(kind: str, handle: object) -> dict[int, int | None] | None:
    """Return each process's memory, or None if the driver keeps no such list."""
    for version in _list_versions():
        if query := getattr(pynvml, f"nvmlDeviceGet{kind}RunningProcesses_{version}", None):
            try:
                return {process.pid: process.usedGpuMemory for process in query(handle)}
            except pynvml.NVMLError as error:
                if error.value not in UNSUPPORTED:
                    raise
    return None


@cache
def _list_versions() -> tuple[str, str]:
    """Return the versions of the calls that list processes, best first. R470 lacks v3."""
    # From 535.43 to 535.86 the newer ones write longer entries than their header now declares,
    # so every process but the first is garbage.
    is_r535 = pynvml.nvmlSystemGetDriverVersion().startswith("535.")
    return ("v2", "v3") if is_r535 else ("v3", "v2")


class _Probe:
    def __init__(self, timeout: float, send: Callable[[Report], None]) -> None:
        pynvml.nvmlInit()
        self._timeout, self._send = timeout, send
        self._events = None
        with contextlib.suppress(pynvml.NVMLError):
            self._events = pynvml.nvmlEventSetCreate()
        self._gpus = [_Gpu(index, self._events) for index in range(pynvml.nvmlDeviceGetCount())]
        self._threads = ThreadPoolExecutor(len(self._gpus) or 1)
        self._asked: dict[_Gpu, Future[Report]] = {}
        self._shared: list[_Gpu] = []
        self._has_looked = threading.Event()
        threading.Thread(target=self._poll_memory).start()

    def look(self, shared: list[str]) -> None:
        is_first = not self._asked
        ready = [gpu for gpu in self._gpus if gpu not in self._asked or self._asked[gpu].done()]
        asked = {gpu: self._threads.submit(gpu.look) for gpu in ready}
        self._asked |= asked
        answered, _ = wait(asked.values(), self._timeout)
        silence = {"error": None, "message": f"NVML did not answer within {self._timeout:g} s"}
        reports = [
            asked[gpu].result() if asked.get(gpu) in answered else {"uuid": gpu.uuid, **silence}
            for gpu in self._gpus
        ]
        self._send({"gpus": reports})
        self._shared = [gpu for gpu in self._gpus if gpu.uuid in shared]
        self._has_looked.set()
        if is_first and self._events and self._gpus:
            threading.Thread(target=self._wait_for_xids).start()

    def _poll_memory(self) -> None:
        while self._has_looked.wait():
            self._has_looked.clear()
            while self._shared:
                if grown := [gpu.uuid for gpu in self._shared if gpu.has_grown()]:
                    self._send({"grown": grown})
                time.sleep(_POLL_SECONDS)

    def _wait_for_xids(self) -> None:
        while True:
            try:
                event = pynvml.nvmlEventSetWait(self._events, _XID_WAIT_MILLISECONDS)
            except pynvml.NVMLError as error:
                if error.value != pynvml.NVML_ERROR_TIMEOUT:  # A lost GPU fails it at once.
                    time.sleep(_XID_WAIT_MILLISECONDS / 1000)
                continue
            for gpu in self._gpus:
                if gpu.handle and bytes(gpu.handle) == bytes(event.device):
                    self._send({"xid": event.eventData, "uuid": gpu.uuid})


def _serve(requests: SimpleQueue[str], send: Callable[[Report], None]) -> None:
    try:
        probe = _Probe(float(sys.argv[1]), send)
    except pynvml.NVMLError as error:
        send(described(error))
        return
    while True:
        probe.look(json.loads(requests.get()))


def main() -> None:
    output = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # the CUDA toolkit's stub of the library prints a warning
    sending = threading.Lock()

    def send(report: Report) -> None:
        with sending, contextlib.suppress(BrokenPipeError):
            print(json.dumps(report), file=output, flush=True)

    # This thread never enters the driver, so the probe ends with the daemon even if NVML hangs.
    requests: SimpleQueue[str] = SimpleQueue()
    threading.Thread(target=_serve, args=(requests, send)).start()
    for line in sys.stdin:
        requests.put(line)
    os._exit(0)


if __name__ == "__main__":
    main()

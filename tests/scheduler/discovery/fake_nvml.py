"""A stand-in for NVIDIA's driver, under the real pynvml.

    driver = FakeDriver(tmp_path)
    driver.set([gpu(0), gpu(1, slices=[mig_slice("1g.10gb", 7)])])
    subprocess.Popen(["skerry", "serve"], env=os.environ | driver.environ)

To answer another query, add its line to fake_nvml.c and its answer to `_gpu_answers`.
"""

import json
import re
import struct
import subprocess
from ctypes import c_size_t, c_uint
from dataclasses import dataclass, field
from pathlib import Path
from xml.etree import ElementTree

import pynvml

from skerry.jobspec.idset import to_mask
from tests import needs

HANG, CRASH = -1, -2  # statuses, beside NVML's own
SWITCH = "switch"
MIB = 1 << 20


@dataclass
class FakeProcess:
    pid: int
    memory: int = 500 * MIB
    kind: str = "C"  # as nvidia-smi has it: C computes, G draws, C+G does both
    utilisation: int = 0


@dataclass
class FakeSlice:
    uuid: str
    name: str
    gpu_instance: int
    compute_instance: int = 0
    memory: int = 9984 * MIB
    widths: tuple = (1, 1)  # of the GPU instance and the compute instance
    errors: dict = field(default_factory=dict)
    processes: tuple = ()


@dataclass
class FakeGpu:
    uuid: str
    bus_id: str
    minor: int
    name: str = "NVIDIA H100 80GB HBM3"
    memory: int = 81559 * MIB
    compute_mode: int = 0
    cpus: tuple = ()
    slices: list | None = None  # None: MIG is off. A None in the list is a hole in the index.
    mig_pending: bool = False
    links: tuple = ()  # for each NVLink, the peer's bus id, SWITCH, or None if it is down
    errors: dict = field(default_factory=dict)  # such as {"MemoryInfo": NVML_ERROR_NO_PERMISSION}
    processes: tuple = ()
    utilisation: int = 0
    recovery_action: int = 0


def gpu(n, **changes):
    usual = {
        "uuid": f"GPU-a{n:x}b2c3d4-1111-2222-3333-444455556666",
        "bus_id": f"0000:{0x1A + n:02x}:00.0",
        "minor": n,
    }
    return FakeGpu(**usual | changes)


def mig_slice(profile, gpu_instance, compute_instance=0, **changes):
    usual = {
        "uuid": f"MIG-{gpu_instance:02x}{compute_instance:02x}e5f6-7777-8888-9999-aaaabbbbcccc",
        "name": f"NVIDIA H100 80GB HBM3 MIG {profile}",
    }
    return FakeSlice(
        gpu_instance=gpu_instance, compute_instance=compute_instance, **usual | changes
    )


class FakeDriver:
    def __init__(self, directory):
        library = directory / "libnvidia-ml.so.1"
        source = Path(__file__).with_suffix(".c")
        subprocess.run([needs.program("cc"), "-shared", "-fPIC", "-o", library, source], check=True)
        self._answers = directory / "nvml-answers"
        self.environ = {"LD_LIBRARY_PATH": str(directory), "FAKE_NVML": str(self._answers)}
        self._events = []

    def set(self, gpus, version="580.105.08", start_status=0):
        """Takes effect at once, in running processes too."""
        lines = [
            f"nvmlInitWithFlags 0 0 {start_status} ",
            f"nvmlSystemGetDriverVersion 0 0 0 {_hex(version)}",
            _line("Count_v2", 0, 0, len(gpus), {}),
        ]
        for index, device in enumerate(gpus):
            handle = 100 * (index + 1)
            lines.append(_line("HandleByIndex_v2", 0, index, c_size_t(handle), device.errors))
            lines += _lines(handle, _gpu_answers(device, version), device.errors)
            lines += _slice_lines(handle, device.slices or [])
            status = device.errors.get("RegisterEvents", 0)
            lines.append(f"nvmlDeviceRegisterEvents {handle} 0 {status} ")
        self._lines = lines
        self._write()

    def xid(self, index, number):
        kind = pynvml.nvmlEventTypeXidCriticalError
        self._events.append(struct.pack("PQQii", 100 * (index + 1), kind, number, -1, -1))
        self._write()

    def _write(self):
        lines = [*self._lines, f"nvmlEventSetCreate 0 0 0 {_hex(len(self._events))}"]
        lines += (f"nvmlEventSetWait_v2 0 {n} 0 {e.hex()}" for n, e in enumerate(self._events))
        draft = self._answers.with_suffix(".new")
        draft.write_text("".join(f"{line}\n" for line in lines))
        draft.replace(self._answers)


def _hex(value):
    if isinstance(value, str):
        return value.encode().hex() + "00"
    return bytes(c_uint(value) if isinstance(value, int) else value).hex()


def _line(query, handle, argument, value, errors):
    status = errors.get(re.sub(r"_v\d$", "", query), 0)
    return f"nvmlDeviceGet{query} {handle} {argument} {status} {_hex(value)}"


def _lines(handle, answers, errors):
    return [_line(query, handle, argument, value, errors) for query, argument, value in answers]


def _pci_info(bus_id):
    return pynvml.nvmlPciInfo_t(busId=bus_id.upper().zfill(16).encode())


def _gpu_answers(device, version):
    """(query, its numeric argument, answer)"""
    yield "UUID", 0, device.uuid
    yield "Name", 0, device.name
    yield "PciInfo_v3", 0, _pci_info(device.bus_id)
    yield "MinorNumber", 0, device.minor
    used = sum(process.memory for process in device.processes)
    yield "MemoryInfo", 0, pynvml.c_nvmlMemory_t(device.memory, device.memory - used, used)
    yield "ComputeMode", 0, device.compute_mode
    yield "CpuAffinity", 0, to_mask(device.cpus).to_bytes(64, "little")
    yield "MigMode", 0, device.slices is not None
    yield "MigMode", 1, device.slices is not None or device.mig_pending
    yield "MaxMigDeviceCount", 0, 0 if device.slices is None else 7
    for link, peer in enumerate(device.links):
        yield "NvLinkState", link, peer is not None
        yield "NvLinkVersion", link, 6
        yield "NvLinkRemoteDeviceType", link, 2 if peer == SWITCH else 0
        if peer not in (SWITCH, None):
            yield "NvLinkRemotePciInfo_v2", link, _pci_info(peer)
    count = pynvml.c_nvmlFieldValue_t(fieldId=pynvml.NVML_FI_DEV_NVSWITCH_CONNECTED_LINK_COUNT)
    count.value.uiVal = device.links.count(SWITCH)
    yield "FieldValues", count.fieldId, count
    recovery = pynvml.c_nvmlFieldValue_t(fieldId=230)
    recovery.value.uiVal = device.recovery_action
    yield "FieldValues", recovery.fieldId, recovery
    if device.slices is None:
        yield "UtilizationRates", 0, pynvml.c_nvmlUtilization_t(gpu=device.utilisation)
        yield from _process_answers(device.processes, "535.43" <= version < "535.87")


def _process_answers(processes, has_long_entries=False):
    def array(query, items):
        yield query, 0, len(items)
        yield query, 1, struct.pack("I", len(items)) + b"".join(items)

    for kind in "Compute", "Graphics":
        listed = [
            struct.pack("IQii", p.pid, p.memory, -1, -1) for p in processes if kind[0] in p.kind
        ]
        yield from array(f"{kind}RunningProcesses_v2", listed)
        padding = bytes(8 if has_long_entries else 0)
        yield from array(f"{kind}RunningProcesses_v3", [each + padding for each in listed])
    samples = [struct.pack("IQIIII", p.pid, 0, p.utilisation, 0, 0, 0) for p in processes]
    yield from array("ProcessUtilization", samples)


def _slice_lines(parent, slices):
    lines = []
    for index, piece in enumerate(slices + [None] * (7 - len(slices))):
        handle = parent + 1 + index
        errors = piece.errors if piece else {"MigDeviceHandleByIndex": pynvml.NVML_ERROR_NOT_FOUND}
        lines.append(_line("MigDeviceHandleByIndex", parent, index, c_size_t(handle), errors))
        if piece:
            lines += _lines(handle, _slice_answers(piece), errors)
    return lines


def _slice_answers(piece):
    yield "UUID", 0, piece.uuid
    yield "Name", 0, piece.name
    yield "GpuInstanceId", 0, piece.gpu_instance
    yield "ComputeInstanceId", 0, piece.compute_instance
    yield "MemoryInfo", 0, pynvml.c_nvmlMemory_t(total=piece.memory, free=piece.memory)
    attributes = pynvml.c_nvmlDeviceAttributes(memorySizeMB=piece.memory // MIB)
    attributes.gpuInstanceSliceCount, attributes.computeInstanceSliceCount = piece.widths
    yield "Attributes_v2", 0, attributes
    yield from _process_answers(piece.processes)


def recorded(name):
    """The GPUs of one of the recordings in ../shared/data/nvidia."""
    path = needs.shared(f"nvidia/{name}")
    read = {".txt": _from_listing, ".xml": _from_query, ".json": _from_nvml}[path.suffix]
    return read(path.read_text())


def _from_listing(text):
    name, uuid = re.match(r"GPU 0: (.*) \(UUID: (\S+)\)", text).groups()
    slices = []
    for profile, index, slice_uuid in re.findall(
        r"MIG (\S+) +Device +(\d+): \(UUID: (\S+)\)", text
    ):
        instances = [int(part) for part in slice_uuid.split("/")[1:]] or [int(index) + 1, 0]
        slices.append(FakeSlice(slice_uuid, f"{name} MIG {profile}", *instances))
    return [gpu(0, name=name, uuid=uuid, slices=slices)]


def _from_query(text):
    def memory(element):
        return int(element.findtext("fb_memory_usage/total").split()[0]) * MIB

    def piece(element):
        # The recording gives a slice neither a UUID nor a profile.
        instances = (int(element.findtext(f"{kind}_instance_id")) for kind in ("gpu", "compute"))
        unknown = dict.fromkeys(("UUID", "Name"), pynvml.NVML_ERROR_NOT_SUPPORTED)
        return FakeSlice("", "", *instances, memory(element), errors=unknown)

    return [
        FakeGpu(
            uuid=element.findtext("uuid"),
            bus_id=element.get("id"),
            minor=int(element.findtext("minor_number")),
            name=element.findtext("product_name"),
            memory=memory(element),
            slices=[piece(each) for each in element.iter("mig_device")] or None,
        )
        for element in ElementTree.fromstring(text).iter("gpu")
    ]


def _from_nvml(text):
    answers = json.loads(text)
    return [
        FakeGpu(
            uuid=answers["UUID"],
            bus_id=answers["PciInfo"]["busId"],
            minor=answers["MinorNumber"],
            name=answers["Name"],
            memory=answers["MemoryInfo"]["total"],
            compute_mode=answers["ComputeMode"],
            cpus=tuple(range(answers["CpuAffinity"][0].bit_length())),
        )
    ]

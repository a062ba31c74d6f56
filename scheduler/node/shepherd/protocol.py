"""What the daemon and the shepherd say to each other: lines of JSON, each a list of messages.

    shepherd  ["hello", VERSION, REVISION]       first, and alone on its line
              ["busy", pid]                      instead, while that daemon is connected
    daemon    ["settle", directory, lineage, temporary directory, the mark in its names]
              ["open", whether to contain]
    shepherd  ["opened", keys, doubt, abilities, running keys, its former state directory,
               whether it holds the cgroup of an instance]
                                                 doubt: whether other parts may have started too
    daemon    ["launch", key, plan]              a plan that is a string says why it cannot run
              ["adopt", key, plan or null]       repeats a part's reports, or starts or loses it
              ["adopted"]                        parts not named on this connection are stale
              ["stop", key, signal, least grace]
              ["warn", key, signal]              for those of its processes that listen for it
              ["kill", key, type, note]          it fails, and gets no grace
              ["disown", key]                    no lease will hold for it
              ["give up"]                        on the cleanup commands that fail
              ["check", until]                   nothing starts later, unless another comes
              ["forget", key]
              ["pass", key, round, pairs]      ignored unless the part waits at that round
              ["renew", until]                   the lease, by the clock of processes.now
              ["inspect", number, jobs or null]    answer: [[key, [[pid, name, CPUs]], usage]]
              ["errand", number, until, uid or null, group or null, verb, details...]
                                                 answer: [result, null] or [null, why not]
    shepherd  ["started", key, at]
              ["failed", key, at, type, note, bad CPUs]
              ["ended", key, at, status, notes, usage or null, bytes spooled]
              ["noted", key, note, whether it tells of lost output]
              ["health", why the node is unfit or null, whether this answers a check]
              ["barrier", key, round, pairs, parties]  only the latest is repeated
              ["answer", number, answer]

A shepherd outlives an upgrade, so a change that an older one would misread needs a new VERSION.
An addition needs a new REVISION: an older shepherd then keeps its jobs, and is given no more.
"""

import json
import socket
import struct
from typing import Any, NotRequired, TypedDict

VERSION = 1
REVISION = 2  # The first shepherds name none.
ADDRESS_FILE = "address"  # JSON: the shepherd's "host", "pid" and "sockets"
REFUSAL = "the shepherd cannot start: "  # begins what it writes to stderr then
PMI_STORE_BYTES = 16 << 20  # what a job's tasks may put in all; every node gets a copy
# Types of failure. After NODE_UNFIT, the job goes back to its place in the queue.
MPI_ABORT, MPI_FAILURE, NODE_LOST, NODE_UNFIT = "mpi-abort", "mpi", "node-lost", "node-unfit"
WAIT_TIMEOUT = "wait-timeout"  # a timeout only if its script has left any job
FROZEN = "it was frozen while its node was out of touch with the daemon"
WHILE_OTHERS_WAIT = "while others waited for it in MPI_Init or another PMI barrier"

Key = tuple[int, int, int]  # job, attempt, rank
Message = list[Any]
Abilities = dict[str, tuple[bool, str]]  # for each kind of bound: whether, and how or why not


class Bounds(TypedDict, total=False):
    """What the kernel is to hold a part to."""

    cpus: list[int]
    memory: int  # bytes
    gpus: list[tuple[int, list[int]]]  # the character devices that it may not open: major, minors
    # It shares their memory with their other parts: owner, attempt and bytes, outermost first.
    instances: list[tuple[str, int, int]]
    oom_score: int  # see victims.py


class Sink(TypedDict):
    path: str
    kept: bool  # in the state directory, rather than where the user said
    label: bool


class TaskPlan(TypedDict):
    rank: int
    argv: list[str]
    environment: int  # which of the plan's environments
    variables: dict[str, str]  # laid over that
    cpus: list[int] | None  # None: not pinned
    stdin: str | None
    stdout: Sink
    stderr: Sink


class PmiPlan(TypedDict):
    fd: int  # the number under which each task inherits its socket
    name: str  # of the key-value store
    size: int  # the job's tasks
    parties: int  # the nodes that have any
    mapping: str  # PMI_process_mapping; empty if it is too long


class MpsPlan(TypedDict):
    program: str  # the control daemon
    environment: dict[str, str]  # its own
    servers: dict[str, str]  # the UUIDs of each one's GPUs, by its pipe directory


class Plan(TypedDict):
    tasks: list[TaskPlan]
    environments: list[dict[str, str]]
    cwd: str
    tmpdir: str
    grace: float  # seconds from a request to stop until SIGKILL
    kept_limit: tuple[int, bool]  # bytes a stream, and whether the job has asked for that
    spool: NotRequired[str]  # the stem of its kept files, if they are sent on
    user: NotRequired[int]  # a uid other than the shepherd's
    bounds: NotRequired[Bounds]
    files: NotRequired[list[tuple[str, int, str, int | None]]]  # path, mode, base64, mtime
    rlimits: NotRequired[list[tuple[str, int]]]
    umask: NotRequired[int]
    group: NotRequired[str]  # other than the user's own
    truncate: NotRequired[list[str]]
    after: NotRequired[int]  # a rank that must start first, as it truncates a shared file
    duration: NotRequired[float]
    own_grace: NotRequired[float]  # instead of `grace`, which still holds for its output
    warnings: NotRequired[list[tuple[int, float, bool]]]  # see `Notice` in interface.py
    exit_timeout: NotRequired[float]
    spares_success: NotRequired[bool]  # That applies only after a failure, or with MPI.
    exit_on_error: NotRequired[bool]
    # Its task is an instance's script. At its exit the part waits at a barrier of no parties, so
    # that the instance's jobs still have its files and its background processes.
    has_instance: NotRequired[bool]
    pmi: NotRequired[PmiPlan]
    mps: NotRequired[MpsPlan]
    lease: NotRequired[bool]  # It runs only while the node's lease does.
    # Runs as a task would before any does. If it prints anything, that is what the node lacks.
    probe: NotRequired[list[str]]
    # Runs as a task would once the tasks are gone, however they ended. The part waits until it
    # succeeds, and until it has been tried signals only its tasks.
    cleanup: NotRequired[list[str]]
    # These freeze and thaw processes that do not descend from its tasks, and run as `cleanup` does.
    pause: NotRequired[list[str]]
    unpause: NotRequired[list[str]]


_to_json = json.JSONEncoder(separators=(",", ":"), check_circular=False).encode


def encode(value: object) -> bytes:
    return f"{_to_json(value)}\n".encode()


class Decoder:
    """Turns a stream's chunks into messages."""

    def __init__(self) -> None:
        self._pending = bytearray()

    def feed(self, chunk: bytes) -> list[Message]:
        self._pending += chunk
        if b"\n" not in chunk:
            return []
        *lines, self._pending = self._pending.split(b"\n")
        return [message for line in lines for message in json.loads(line.decode())]


def peer_uid(connection: socket.socket) -> int:
    return _credentials(connection)[1]


def peer_pid(connection: socket.socket) -> int:
    return _credentials(connection)[0]


def _credentials(connection: socket.socket) -> tuple[int, ...]:
    return struct.unpack("iII", connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))

"""The messages between the daemon and a shepherd, and the plan that a launch carries.

A line is a JSON list of messages. A message is a list of its class's name in lower case and then
its fields, so the names of those classes and the order of their fields are the format. JSON turns
the tuples inside a field into lists; only those that are a `Key` are made tuples again.

A connection begins with `Hello`, `Open` and `Opened`. The daemon then adopts its parts, and the
shepherd repeats each one's reports until the daemon says `Forget`. Before `Open` comes a space, and
with it a second socket, which brings each `channel.Call`.

A shepherd outlives an upgrade, so a change that an older one would misread needs a new VERSION.
An addition needs a new REVISION: an older shepherd then keeps its jobs, and is given no more.
`_downgrade` has all that is said differently to one, and fields that it lacks have defaults.
"""

import json
import socket
import struct
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Generic, Literal, NamedTuple, NotRequired, TypedDict, TypeVar, get_args

VERSION = 1
REVISION = 2
ADDRESS_FILE = "address"  # holds an `Address`
REFUSAL = "the shepherd cannot start: "  # begins what it writes to stderr then
PMI_STORE_BYTES = 16 << 20  # what a job's tasks may put in all; every node gets a copy
FROZEN = "it was frozen while its node was out of touch with the daemon"
# The seconds within which a successor must begin, counted from when its predecessor began, and from
# when it was handed to its node. So a daemon that hears nothing still knows when none can any more.
PATIENCE, SUCCESSOR_SECONDS = 0.05, 0.25
PORT_ROUNDS = -2, -1  # of the barrier at which a job's nodes learn its ports; PMI's begin at 0
WHILE_OTHERS_WAIT = "while others waited for it in MPI_Init or another PMI barrier"

Key = tuple[int, int, int]  # job, attempt, rank
Usage = tuple[float, int]  # CPU seconds, and peak memory in bytes
Abilities = dict[str, tuple[bool, str]]  # for each kind of bound: whether, and how or why not
# fmt: off
FailureType = Literal[  # mypy holds these to the model's, which a shepherd may not import.
    "timeout", "wait-timeout", "exec", "exit-timeout", "exit-on-error", "oom", "gpu-oom", "mpi",
    "mpi-abort", "lost", "node-lost", "node-unfit", "abandoned",
]
# fmt: on
Miss = Literal["starting", "ended", "frozen", "silent"]  # why a part has not got a signal
MPI_ABORT: FailureType = "mpi-abort"
MPI_FAILURE: FailureType = "mpi"
NODE_LOST: FailureType = "node-lost"
NODE_UNFIT: FailureType = "node-unfit"  # The job goes back to its place in the queue.
WAIT_TIMEOUT: FailureType = "wait-timeout"  # a timeout only if its script has left any job


class Address(TypedDict, total=False):
    """Where a shepherd listens."""

    version: int
    host: str
    pid: int
    sockets: list[str]


class Bounds(TypedDict, total=False):
    """What the kernel is to hold a part to."""

    cpus: list[int]
    memory: int  # bytes
    gpus: list[tuple[int, list[int]]]  # the character devices that it may not open: major, minors
    # It shares their memory with their other parts: owner, attempt and bytes, outermost first.
    instances: list[tuple[str, int, int]]
    oom_score: int  # see launch/containment.py


class Sink(TypedDict):
    """Where one output stream of a task goes."""

    path: str
    kept: bool  # in the state directory, rather than where the user said
    label: bool


class TaskPlan(TypedDict):
    """How to start one task."""

    rank: int
    argv: list[str]
    environment: int  # which of the plan's environments
    variables: dict[str, str]  # laid over that
    cpus: list[int] | None  # None: not pinned
    stdin: str | None
    stdout: Sink
    stderr: Sink


class PmiPlan(TypedDict):
    """What a part's PMI server must know of the job."""

    fd: int  # the number under which each task inherits its socket
    name: str  # of the key-value store
    size: int  # the job's tasks
    parties: int  # the nodes that have any
    mapping: str  # PMI_process_mapping; empty if it is too long


class MpsPlan(TypedDict):
    """The MPS servers that a part starts for itself."""

    program: str  # the control daemon
    environment: dict[str, str]  # its own
    servers: dict[str, str]  # the UUIDs of each one's GPUs, by its pipe directory


class PortsPlan(TypedDict):
    """A job's TCP ports. The tasks' variables have a `port_stand_in` for each."""

    names: list[str]
    picks: bool  # whether this node does
    parties: int  # the nodes that must know them


class StdinPlan(TypedDict):
    """The stdin that a client sends to each task."""

    is_typed: bool
    readers: int  # the job's tasks
    patience: float  # the seconds for which it may have no client


def port_stand_in(name: str) -> str:
    return f"<port:{name}>"  # A task's own variables hold no text of the user's.


class KeepPlan(TypedDict):
    """Which files a part keeps when it ends."""

    patterns: list[str]
    archive: str  # in the state directory
    most: int  # files
    node: str  # its name
    has_peers: bool  # whether the job has other nodes
    is_first: bool  # Only the node of task 0 warns of a pattern that matches nothing.


class Plan(TypedDict):
    """All that a shepherd needs to run one part."""

    tasks: list[TaskPlan]
    environments: list[dict[str, str]]
    cwd: str
    may_lack_cwd: NotRequired[bool]  # It then starts in its temporary directory.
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
    by_line: NotRequired[bool]  # Its files have other writers, so each task's lines are kept whole.
    duration: NotRequired[float]
    own_grace: NotRequired[float]  # instead of `grace`, which still holds for its output
    warnings: NotRequired[list[tuple[int, float, bool]]]  # signal, seconds, is the job's own
    exit_timeout: NotRequired[float]
    spares_success: NotRequired[bool]  # That applies only after a failure, or with MPI.
    exit_on_error: NotRequired[bool]
    # Its task is an instance's script. At its exit the part waits at a barrier of no parties, so
    # that the instance's jobs still have its files and its background processes.
    has_instance: NotRequired[bool]
    terminal: NotRequired[tuple[int, int]]  # Task 0 is here, and gets one: rows and columns.
    stdin: NotRequired[StdinPlan]
    detach_timeout: NotRequired[float]
    # For the command of a client: laid over the first task's variables, and what goes before it
    # without and with a terminal.
    guest_variables: NotRequired[dict[str, str]]
    guest_prefixes: NotRequired[tuple[list[str], list[str]]]
    pmi: NotRequired[PmiPlan]
    mps: NotRequired[MpsPlan]
    ports: NotRequired[PortsPlan]
    keep: NotRequired[KeepPlan]
    lease: NotRequired[bool]  # It runs only while the node's lease does.
    # Runs as a task would before any does. If it prints anything, that is what the node lacks.
    probe: NotRequired[list[str]]
    # Runs as a task would once the tasks are gone, however they ended. The part waits until it
    # succeeds, and until it has been tried signals only its tasks.
    cleanup: NotRequired[list[str]]
    # These freeze and thaw processes that do not descend from its tasks, and run as `cleanup` does.
    pause: NotRequired[list[str]]
    unpause: NotRequired[list[str]]


# From the daemon, about one part.


class Launch(NamedTuple):
    """Starts a part, unless it is known already."""

    key: Key
    plan: Plan | str  # or why it cannot run


class Adopt(NamedTuple):
    """Repeats a part's reports. An unknown part starts if it cannot have before, or is lost."""

    key: Key
    plan: Plan | str | None


class Follow(NamedTuple):
    """Starts a successor on the grant of another part, once that has ended; or is `Returned`."""

    key: Key
    after: Key
    plan: Plan
    until: float  # on the clock of `linux.now`


class Recall(NamedTuple):
    """Has a successor returned at once, unless it has begun."""

    key: Key


class Reclaim(NamedTuple):
    """Adopts a successor of an earlier connection. One that cannot have begun is `Returned`."""

    key: Key


class Forget(NamedTuple):
    """Drops a part's record, and kills the part if it runs."""

    key: Key


class Stop(NamedTuple):
    """Signals a part, and kills it after its grace."""

    key: Key
    signal: int
    least_grace: float  # seconds


class Warn(NamedTuple):
    """Signals those of a part's processes that listen for the signal."""

    key: Key
    signal: int


class Limit(NamedTuple):
    """Replaces the `duration` and the `warnings` of a part's plan. A repeat changes nothing."""

    key: Key
    duration: float  # 0 is none
    warnings: Sequence[tuple[int, float, bool]]


class Kill(NamedTuple):
    """Fails a part, with no grace."""

    key: Key
    type: FailureType
    note: str


class Disown(NamedTuple):
    """Kills a part if it is leased, since no lease will hold for it."""

    key: Key


class Pass(NamedTuple):
    """Lets a part through a barrier. It is ignored unless the part waits at that round."""

    key: Key
    round: int
    pairs: dict[str, str]


# From the daemon, about the node. Times are on the clock of `linux.now`.


class Open(NamedTuple):
    """Tells a shepherd where it lives now, and asks for `Opened`."""

    contains: bool  # whether to try out cgroups
    directory: str
    lineage: str
    temporary: str  # where jobs get their directories
    mark: str  # in the names of those


class Adopted(NamedTuple):
    """Forgets every part that has not been named on this connection."""


class Renew(NamedTuple):
    """Sets the end of the node's lease."""

    until: float


class Check(NamedTuple):
    """Asks for `Health`. Nothing starts after `until`, unless another check comes."""

    until: float


class GiveUp(NamedTuple):
    """Abandons the cleanup commands that fail."""


class Inspect(NamedTuple):
    """Asks for an `Answer` about the running parts of those jobs, or of all."""

    number: int
    jobs: list[int] | None


class Signal(NamedTuple):
    """Signals the tasks of parts, or with the signal 0 only finds out if it could."""

    number: int
    deliveries: Sequence[tuple[Key, int, bool]]  # each with its signal, and whether it is a `Warn`


class Errand(NamedTuple):
    """Works on a user's files, as that user and not after `until`. `ErrandDone` answers."""

    uid: int | None
    group: str | None = None
    umask: int | None = None
    read: str | None = None  # a hostfile
    empty: Sequence[str] = ()
    append: Sequence[tuple[str, Sequence[str]]] = ()  # files, each with its lines
    until: float = 0.0
    number: int = 0


SuccessorRequest = Follow | Recall | Reclaim
Order = Stop | Warn | Limit | Kill | Disown | Pass
PartRequest = Launch | Adopt | Forget | SuccessorRequest | Order
NodeRequest = Open | Adopted | Renew | Check | GiveUp | Inspect | Signal | Errand
Request = PartRequest | NodeRequest


# From the shepherd, about one part. Times are the wall clock's.


class Began(NamedTuple):
    """A successor has its grant. It is left out if another report can say so at once."""

    key: Key
    at: float


class Returned(NamedTuple):
    """A successor has not begun, and never will. This is said once, and needs no `Forget`."""

    key: Key
    until: float  # that of its `Follow`, since it may be handed over again; 0 after a `Reclaim`


class Started(NamedTuple):
    """The part's first task has started."""

    key: Key
    at: float
    ports: Mapping[str, int] | None = None  # those that it has picked


class Failed(NamedTuple):
    """The part has failed, and is being stopped."""

    key: Key
    at: float
    type: FailureType
    note: str
    bad_cpus: Sequence[int]


class Noted(NamedTuple):
    """A warning that does not wait for the part's end."""

    key: Key
    note: str
    is_loss: bool  # of output


class Barrier(NamedTuple):
    """The part waits for `Pass`. Only its latest barrier is repeated."""

    key: Key
    round: int
    pairs: dict[str, str]
    parties: int  # 0 at the end of an instance's script


class Exited(NamedTuple):
    """The part's last process is gone, but to keep its files may take long."""

    key: Key


class Ended(NamedTuple):
    """The part's last process is gone, and its output is complete."""

    key: Key
    at: float
    status: int | None
    notes: Sequence[str]
    usage: Usage | None
    spooled: Sequence[int] = (0, 0, 0)  # bytes of stdout, of stderr and of its archive


# From the shepherd, about the node.


class Hello(NamedTuple):
    """The first message, alone on its line."""

    version: int
    revision: int = 0


class Busy(NamedTuple):
    """In place of `Hello`, while another daemon is connected."""

    pid: int


class Opened(NamedTuple):
    """What the shepherd has, and what it can do."""

    keys: Sequence[Key]
    journal_incomplete: bool  # whether other parts may have started too
    abilities: Abilities
    ended: Sequence[Key] = ()  # among the keys
    former_state: str = ""  # the state directory in which it has kept output so far
    has_instances: bool = False  # whether it holds the cgroup of an instance
    lacks_successors: bool = False  # whether other successors may have begun too


class Health(NamedTuple):
    """Why the node is unfit, if it is."""

    trouble: str | None
    answers_check: bool


LivePart = tuple[Key, list[tuple[int, str, list[int]]], Usage]  # processes: pid, name and CPUs


class Answer(NamedTuple):
    """The reply to `Inspect`."""

    number: int
    parts: list[LivePart]


class Signaled(NamedTuple):
    """The reply to `Signal`."""

    number: int
    misses: Sequence[Miss | None]  # one for each delivery


class ErrandDone(NamedTuple):
    """The reply to `Errand`."""

    number: int
    error: str | None = None
    text: str = ""  # that was read
    unwritten: Sequence[int] = ()  # the positions of the files that could not be appended to


class Rejected(NamedTuple):
    """The shepherd did not understand a request."""

    what: str


Report = Began | Started | Failed | Noted | Barrier | Exited | Ended
Numbered = Answer | Signaled | ErrandDone
Reply = Report | Returned | Hello | Busy | Opened | Health | Numbered | Rejected


class Unknown(NamedTuple):
    """What a codec makes of a message that has a strange name or the wrong number of fields."""

    what: str  # It quotes no field, since plans hold users' secrets.


Message = TypeVar("Message", bound=tuple[object, ...])
_to_json = json.JSONEncoder(separators=(",", ":"), check_circular=False).encode


def json_line(value: object) -> bytes:
    return f"{_to_json(value)}\n".encode()


class Codec(Generic[Message]):
    """Converts between the classes of a union and their form in JSON."""

    def __init__(self, union: object) -> None:
        self._types = {one.__name__.lower(): one for one in get_args(union)}
        self._names = {one: name for name, one in self._types.items()}
        self._keyed = {name for name, one in self._types.items() if one._fields[:1] == ("key",)}

    def dump(self, messages: Iterable[Message]) -> list[list[Any]]:
        names = self._names
        return [[names[type(message)], *message] for message in messages]

    def load(self, raw: Any) -> Message | Unknown:
        name = None
        try:
            name, *fields = raw
            if name in self._keyed:
                fields[0] = tuple(fields[0])
            if name == "follow":
                fields[1] = tuple(fields[1])
            message: Message = self._types[name](*fields)
        except (LookupError, TypeError, ValueError):
            return Unknown(f"{name!a:.40}")
        return message

    def encode(self, messages: Iterable[Message]) -> bytes:
        return json_line(self.dump(messages))

    def decode(
        self, chunk: bytes, unread: bytearray, loads: Callable[[str], Any] = json.loads
    ) -> list[Message | Unknown]:
        """Return the messages that a stream's next chunk completes, and keep the rest unread.

        Raises ValueError for a line that is not JSON.
        """
        unread += chunk
        if b"\n" not in chunk:
            return []
        *lines, unread[:] = unread.split(b"\n")
        return [self.load(raw) for line in lines for raw in loads(line.decode())]


REQUESTS = Codec[Request](Request)
REPLIES = Codec[Reply](Reply)


def dump_for(revision: int, requests: Iterable[Request]) -> list[list[object]]:
    """Return the requests in the form in which a shepherd of that revision takes them."""
    dumped = REQUESTS.dump(requests)
    return dumped if revision >= REVISION else list(filter(None, map(_downgrade, dumped)))


def _downgrade(request: list[object]) -> list[object] | None:
    match request[0]:
        case "open" | "stop":  # It stops always with SIGTERM, and the usual grace.
            return request[:2]
        case "launch" | "adopt":  # It would misread the plan.
            return ["adopt", request[1], None]
        case "adopted" | "forget" | "pass" | "renew" | "inspect":
            return request
    return None  # It knows no other.


def peer_uid(connection: socket.socket) -> int:
    return _credentials(connection)[1]


def peer_pid(connection: socket.socket) -> int:
    return _credentials(connection)[0]


def _credentials(connection: socket.socket) -> tuple[int, ...]:
    return struct.unpack("iII", connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))

"""A part's PMI-1 server: its tasks' key-value store and barriers, and the watch over their exits.

Across nodes a barrier takes two *rounds*, each reported to the daemon and passed by it. The even
one exchanges what was put. The odd one says that every node has it, and releases the tasks. So no
task can exit while another node still needs what it put, and nobody but the shepherds need
remember anything: a part's latest report is all that a new daemon must hear.
"""

import os
import re
import socket
from collections.abc import Callable, Iterator
from functools import partial

from . import protocol
from .failure import LaunchError
from .limits import out_of_the_way, up_to_the_hard_limit
from .linux import Poller, describe
from .protocol import FailureType, PmiPlan, json_line

KEY_MAX, VALUE_MAX = 64, 1024
_LINE_MAX = 4096  # also the most that is read at once, so that a flood delays nobody
_TO_END_OF_LINE = re.compile(r"(?:^|\s)(value|message|error_msg)=", re.ASCII)
_WORD = re.compile(r"(?<!\S)([^\s=]+)=(\S*)", re.ASCII)
_SPAWN_COUNTS = "spawnssofar", "totspawns"
SOCKETS_PER_TURN = 64
_PAIR_BYTES = 64  # what a pair counts beyond its text
_LAST_READS = 64  # as much as a socket holds
_EXIT_SECONDS = 2.0  # a task that closes its descriptor is mostly about to exit, which says more
_GREATEST_OWN_CODE = 0xFFFF  # MPICH aborts on a fatal error too, and its codes are far greater
_FIXED_REPLIES = {
    "get_maxes": f"maxes rc=0 kvsname_max=64 keylen_max={KEY_MAX} vallen_max={VALUE_MAX}",
    "get_appnum": "appnum rc=0 appnum=0",
    "publish_name": "publish_result rc=-1 msg=not_supported",
    "unpublish_name": "unpublish_result rc=-1 msg=not_supported",
    "lookup_name": "lookup_result rc=-1 msg=not_supported",
    "spawn": "spawn_result rc=-1",
}

Request = dict[str, str]


class ProtocolError(Exception):
    """What a task did wrong, as a clause that follows its name."""


class Wire:
    """One task's socket, which carries lines of `key=value` words (Flux's RFC 13).

    Bytes are read as Latin-1, so that whatever a task puts comes back unchanged.
    """

    def __init__(self, rank: int, fd: int) -> None:
        self.rank = rank
        self.fd = fd
        self.is_at_end = False
        self._unread = ""
        self._spawn: Request | None = None  # while one is being read

    def read(self) -> bool:
        """Read once, and return whether there may be more."""
        try:
            chunk = os.read(self.fd, _LINE_MAX)
        except BlockingIOError:
            return False
        except OSError:  # it left a reply unread
            chunk = b""
        self.is_at_end = not chunk
        self._unread += chunk.decode("latin-1")
        return bool(chunk)

    def requests(self) -> Iterator[Request]:
        *lines, self._unread = self._unread.split("\n")
        if max(map(len, [*lines, self._unread])) > _LINE_MAX:
            raise ProtocolError(f"sent a line of over {_LINE_MAX} bytes to PMI_FD")
        for line in lines:
            request = _parse(line)
            if self._spawn is not None:
                # A spawn has a block of lines for each program, and one reply after the last.
                self._spawn |= {key: request[key] for key in _SPAWN_COUNTS if key in request}
                if line.strip() == "endcmd":
                    counts, self._spawn = self._spawn, None
                    if len(set(counts.values())) <= 1:
                        yield {"cmd": "spawn"}
            elif request.get("mcmd") == "spawn":
                self._spawn = {}
            elif "cmd" in request:
                yield request
            else:
                raise ProtocolError(f"sent {line[:40]!a} to PMI_FD, which is no PMI-1 request")

    def reply(self, words: str) -> None:
        line = f"cmd={words}\n".encode("latin-1")
        try:
            is_whole = os.write(self.fd, line) == len(line)
        except BlockingIOError:
            is_whole = False
        except OSError:  # it has gone, which its exit will tell
            return
        if not is_whole:
            raise ProtocolError("sent requests to PMI_FD without reading the replies")


def _parse(line: str) -> Request:
    head, *rest = _TO_END_OF_LINE.split(line, maxsplit=1)
    return dict(_WORD.findall(head)) | ({rest[0]: rest[1]} if rest else {})


class Server:
    """Serves the tasks of one part."""

    def __init__(
        self,
        plan: PmiPlan,
        poller: Poller,
        on_barrier: Callable[[int, dict[str, str], int], None],  # round, pairs, parties
        on_failure: Callable[[FailureType, str, int | None], None],  # with the culprit's status
        set_alarm_once: Callable[[Callable[[], None], float], None],
    ) -> None:
        self._poller, self._set_alarm_once = poller, set_alarm_once
        self._on_barrier, self._on_failure = on_barrier, on_failure
        self._plan = plan
        self._wires: dict[int, Wire] = {}  # by rank
        # RFC 13 wants an empty mapping where it is too long, but MPICH 4 then fails to start.
        self._store = {"PMI_process_mapping": plan["mapping"]} if plan["mapping"] else {}
        self._fresh: dict[str, str] = {}  # put here since the last barrier
        self._room = 0
        self._round = 0
        self.is_used = False  # by any task, at any time
        self._in_mpi: set[int] = set()  # between init and finalize
        self._waiting: set[int] = set()
        self._first_exit: tuple[int, int] | None = None  # rank and status
        self._first_closed: int | None = None
        self._is_silenced = False

    def connect(self, ranks: list[int], hand_over: Callable[[int], None]) -> None:
        """Make a socket for each task, and pass the tasks' ends to `hand_over` in order."""
        self._room = protocol.PMI_STORE_BYTES * len(ranks) // self._plan["size"]
        try:
            with up_to_the_hard_limit():
                for rank in ranks:
                    ours, theirs = (end.detach() for end in socket.socketpair())
                    wire = self._wires[rank] = Wire(rank, out_of_the_way(ours))
                    hand_over(theirs)
                    os.set_blocking(wire.fd, False)
                    self._poller.add(wire.fd, partial(self._serve, wire))
        except OSError as error:
            note = f"cannot make its tasks' PMI sockets: {error.strerror} (-o pmi=off needs none)"
            raise LaunchError(note) from error

    def _silence(self) -> None:
        """Stop answering. The sockets stay open, or the tasks would bury a failure in noise."""
        self._is_silenced = True
        for wire in self._wires.values():
            self._poller.remove(wire.fd)

    def close(self) -> None:
        self._silence()
        for wire in self._wires.values():
            os.close(wire.fd)
        self._wires.clear()

    def on_exit(self, rank: int, status: int) -> None:
        wire = self._wires[rank]
        for _ in range(_LAST_READS):  # an abort may come just before the exit
            if self._is_silenced or not self._serve(wire):
                break
        if self._is_silenced:
            return
        if rank in self._in_mpi and self._plan["size"] > 1:
            self._fail(rank, f"{describe(status)} without calling MPI_Finalize", status)
        elif not self._first_exit:
            self._first_exit = rank, status
            self._check_for_absentees()

    def pass_barrier(self, number: int, pairs: dict[str, str]) -> None:
        if number != self._round or len(self._waiting) < len(self._wires) or self._is_silenced:
            return
        self._round += 1
        if number % 2:
            self._release()
        else:
            self._store |= pairs
            self._report_round()

    def _serve(self, wire: Wire) -> bool:
        """Handle what a task has sent. Returns whether there may be more to read."""
        has_more = wire.read()
        try:
            for request in wire.requests():
                if not self._is_silenced:
                    self._handle(wire, request)
        except ProtocolError as error:
            self._fail(wire.rank, str(error))
        if wire.is_at_end and not self._is_silenced:
            self._poller.remove(wire.fd)
            if self._first_closed is None:
                self._first_closed = wire.rank
                self._check_for_absentees()
        return has_more

    def _handle(self, wire: Wire, request: Request) -> None:
        command = request["cmd"]
        if command == "abort":
            self._abort(wire.rank, request)
        elif wire.rank in self._waiting:
            raise ProtocolError("sent a request to PMI_FD while it was in a barrier")
        elif command == "barrier_in":
            self._waiting.add(wire.rank)
            if len(self._waiting) < len(self._wires):
                self._check_for_absentees()
            elif self._plan["parties"] > 1:
                self._report_round()
            else:
                self._release()
        else:
            wire.reply(_FIXED_REPLIES.get(command) or self._answer(wire.rank, command, request))

    def _answer(self, rank: int, command: str, request: Request) -> str:
        match command:
            case "get":
                value = self._store.get(request.get("key", ""))
                return "get_result rc=4" if value is None else f"get_result rc=0 value={value}"
            case "put":
                return f"put_result rc={self._put(request.get('key', ''), request.get('value'))}"
            case "init":
                if request.get("pmi_version") != "1":
                    return "response_to_init rc=-1 pmi_version=1 pmi_subversion=1"
                self._in_mpi.add(rank)
                self.is_used = True
                return "response_to_init rc=0 pmi_version=1 pmi_subversion=1"
            case "finalize":
                self._in_mpi.discard(rank)
                return "finalize_ack rc=0"
            case "get_my_kvsname":
                return f"my_kvsname rc=0 kvsname={self._plan['name']}"
            case "get_universe_size":
                return f"universe_size rc=0 size={self._plan['size']}"
        raise ProtocolError(f"sent the unknown command {command[:40]!a} to PMI_FD")

    def _put(self, key: str, value: str | None) -> int:
        """Return PMI's code for a bad key or value, or 0."""
        if not 0 < len(key) <= KEY_MAX:
            return 4
        if value is None or len(value) > VALUE_MAX:
            return 6
        self._room -= len(json_line([key, value])) + _PAIR_BYTES  # as it travels
        if self._room < 0:
            limit = f"{protocol.PMI_STORE_BYTES >> 20} MiB"
            raise ProtocolError(f"put more than its node's share of the job's {limit} of PMI data")
        self._store[key] = self._fresh[key] = value
        return 0

    def _abort(self, rank: int, request: Request) -> None:
        written = request.get("exitcode", "")
        code = int(written) if re.fullmatch(r"[-+]?[0-9]{1,10}", written) else 1
        note = f"task {rank} called MPI_Abort with code {code}"
        if code > _GREATEST_OWN_CODE:
            note = f"task {rank} aborted on the MPI error {code}, which its stderr explains"
        self._silence()
        self._on_failure(protocol.MPI_ABORT, note, (code & 0xFF) << 8)

    def _report_round(self) -> None:
        self._on_barrier(self._round, self._fresh, self._plan["parties"])

    def _release(self) -> None:
        waiting, self._waiting, self._fresh = self._waiting, set(), {}
        for rank in waiting:
            try:
                self._wires[rank].reply("barrier_out rc=0")
            except ProtocolError as error:
                self._fail(rank, str(error))

    def _check_for_absentees(self) -> None:
        if not self._waiting:
            return
        if self._first_exit:
            rank, status = self._first_exit
            self._fail(rank, f"{describe(status)} {protocol.WHILE_OTHERS_WAIT}", status)
        elif self._first_closed is not None:
            self._set_alarm_once(self._give_up, _EXIT_SECONDS)

    def _give_up(self) -> None:
        if self._waiting and self._first_closed is not None and not self._is_silenced:
            self._fail(self._first_closed, f"closed PMI_FD {protocol.WHILE_OTHERS_WAIT}")

    def _fail(self, rank: int, deed: str, status: int | None = None) -> None:
        self._silence()
        self._on_failure(protocol.MPI_FAILURE, f"task {rank} {deed}", status)

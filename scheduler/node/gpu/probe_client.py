"""Starts the NVML probe, asks it for the state of the GPUs, and gives up on it if it hangs."""

import asyncio
import contextlib
import json
from collections.abc import Callable, Collection

from skerry.jobspec.errors import SkerryError
from skerry.scheduler.discovery.host import Host, failure_of
from skerry.scheduler.discovery.nvml import Report
from skerry.scheduler.host import interpreter

_LONGEST_LINE = 16 << 20
_DYING_SECONDS = 1.0


class ProbeError(SkerryError):
    """NVML did not say how the GPUs are."""


class NvmlProbeClient:
    """The node's end of the probe, for one caller at a time."""

    def __init__(self, on_xid: Callable[[str, int], None], on_growth: Callable[[], None]) -> None:
        self._on_xid, self._on_growth = on_xid, on_growth
        self._timeout = Host().timeout()
        self._probe: asyncio.subprocess.Process | None = None
        self._listener: asyncio.Task[None] | None = None  # set while the probe is in service
        self._answers: asyncio.Queue[Report] = asyncio.Queue()

    async def look(self, shared: Collection[str]) -> list[Report]:
        """Return each GPU's report. Until the next, `on_growth` tells of the `shared` GPUs."""
        probe = self._probe if self._probe and self._listener else await self._start()
        assert probe.stdin, "the probe was started without a pipe"
        if not probe.stdin.is_closing():
            probe.stdin.write(json.dumps(list(shared)).encode() + b"\n")
        try:
            async with asyncio.timeout(self._timeout):
                answer = await self._answers.get()
        except TimeoutError:
            answer = {"message": f"NVML did not answer within {self._timeout:g} s"}
        if "gpus" not in answer:
            await self.close()
            raise ProbeError(answer["message"])
        return list(answer["gpus"])

    async def close(self) -> None:
        """Close the driver. The next look opens it anew."""
        if self._listener:
            self._listener.cancel()
            self._listener = None
        if probe := self._probe:
            with contextlib.suppress(ProcessLookupError):
                probe.kill()
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(_DYING_SECONDS):
                    await probe.wait()

    async def _start(self) -> asyncio.subprocess.Process:
        if self._probe and self._probe.returncode is None:  # More would only pile up behind it.
            raise ProbeError(f"process {self._probe.pid} is stuck in the driver")
        command = [*interpreter.running(f"{__package__}.probe"), str(self._timeout / 4)]
        try:
            self._probe = await asyncio.create_subprocess_exec(
                *command,
                stdin=asyncio.subprocess.PIPE,
                stdout=asyncio.subprocess.PIPE,
                start_new_session=True,
                limit=_LONGEST_LINE,
            )
        except OSError as error:
            raise ProbeError(f"the probe could not be started ({error.strerror})") from None
        self._answers = asyncio.Queue()
        self._listener = asyncio.create_task(self._listen(self._probe))
        return self._probe

    async def _listen(self, probe: asyncio.subprocess.Process) -> None:
        assert probe.stdout, "the probe was started without a pipe"
        while (line := await probe.stdout.readline()).endswith(b"\n"):
            message = json.loads(line)
            if "xid" in message:
                self._on_xid(message["uuid"], message["xid"])
            elif "grown" in message:
                self._on_growth()
            else:
                self._answers.put_nowait(message)
        failure = failure_of(await probe.wait(), b"") or "gave no answer"
        self._answers.put_nowait({"message": f"NVML {failure}"})

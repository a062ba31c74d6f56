"""An event loop and a `Clock` whose time passes only as a test says, and at no cost.

    with VirtualTime() as time:
        hub = time.call(Hub, ..., time.clock)   # anything that needs a running loop
        time.advance(45)                        # every timer fires, in order
        time.step(-3600)                        # the wall clock alone
        answer = time.run(service.wait(...))    # skips ahead for as long as that sleeps

Time stands still while a thread of `asyncio.to_thread` works. A test with real sockets gives
`io_seconds`: for so long, really, they must be silent before time moves on.
"""

import asyncio
import selectors

from skerry.scheduler.host.clock import Clock

START = 1_800_000_000.0  # on the wall clock
_LONGEST_RUN = 3600  # A daemon's timers never run out, so a wait that never ends needs a limit.


class _Selector(selectors.DefaultSelector):
    """Where a loop would sleep until its next timer, this moves the time there."""

    def __init__(self, io_seconds):
        super().__init__()
        self.now, self.threads, self.on_idle = 1000.0, 0, None
        self._io_seconds = io_seconds

    def select(self, timeout=None):
        if timeout == 0:
            return super().select(0)
        if ready := super().select(None if self.threads else self._io_seconds):
            return ready
        if self.on_idle:
            self.on_idle()
        elif timeout is None:
            return super().select()
        else:
            self.now += timeout
        return []


class _Loop(asyncio.SelectorEventLoop):
    def __init__(self, selector):
        self._virtual = selector
        super().__init__(selector)
        self._clock_resolution = 1e-6  # Years of seconds leave a float no nanoseconds.

    def time(self):
        return self._virtual.now

    def run_in_executor(self, *arguments):
        future = super().run_in_executor(*arguments)
        self._virtual.threads += 1
        future.add_done_callback(self._on_thread_done)
        return future

    def _on_thread_done(self, _):
        self._virtual.threads -= 1


class VirtualTime:
    def __init__(self, io_seconds=0):
        self._selector = _Selector(io_seconds)
        self._runner = asyncio.Runner(loop_factory=lambda: _Loop(self._selector))
        self.loop = self._runner.get_loop()
        self._faults = []
        self.loop.set_exception_handler(lambda _, context: self._faults.append(context))
        self._wall_offset, self._uptime_offset, self._boots = START - self.loop.time(), 0.0, 0
        self.clock = Clock(
            wall=lambda: self.loop.time() + self._wall_offset,
            monotonic=self.loop.time,
            uptime=lambda: self.loop.time() + self._uptime_offset,
            boot_id=lambda: f"boot-{self._boots}",
        )

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._runner.close()

    def run(self, awaitable, within=_LONGEST_RUN):
        """Its result, once whatever else is due by then has happened too."""
        try:
            return self.loop.run_until_complete(asyncio.wait_for(awaitable, within))
        finally:
            self.run_until_idle()

    def start(self, awaitable):
        """A task, which has got as far as it can with no time passing."""
        task = asyncio.ensure_future(awaitable, loop=self.loop)
        self.run_until_idle()
        return task

    def call(self, function, *arguments, **keywords):
        """Its result. It is called inside the loop."""

        async def inside():
            return function(*arguments, **keywords)

        return self.run(inside())

    def advance(self, seconds):
        self.run(asyncio.sleep(seconds), within=None)

    def run_until_idle(self):
        """Does all that is due now. An exception that escapes from a callback fails the test."""
        self._selector.on_idle = self.loop.stop
        try:
            self.loop.run_forever()
        finally:
            self._selector.on_idle = None
        if self._faults:
            fault = self._faults.pop(0)
            raise AssertionError(fault["message"]) from fault.get("exception")

    def step(self, seconds):
        """Sets the wall clock forwards or back."""
        self._wall_offset += seconds

    def stall(self, seconds):
        """As the process is stopped: time passes, and timers fire late."""
        self._selector.now += seconds

    def suspend(self, seconds):
        """As the machine sleeps: time passes, but no timer comes nearer."""
        self._wall_offset += seconds
        self._uptime_offset += seconds

    def reboot(self, seconds):
        """The machine is off for so long."""
        self._wall_offset += seconds
        self._uptime_offset = 10 - self.loop.time()
        self._boots += 1

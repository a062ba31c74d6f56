import gc
import os
import signal
import traceback
from collections.abc import Callable, Iterable


def fork(work: Callable[[], None], keep: Iterable[int] = ()) -> int:
    """Runs `work` in a child that holds no descriptor but the standard ones and `keep`."""
    pid = os.fork()
    if pid:
        return pid
    try:
        gc.disable()  # a collected socket would close a number that has been used again
        signal.set_wakeup_fd(-1)
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        low = 3
        for fd in sorted(keep):
            os.closerange(low, fd)
            low = fd + 1
        os.closerange(low, os.sysconf("SC_OPEN_MAX"))
        work()
    except BaseException:
        traceback.print_exc()
        os._exit(1)
    os._exit(0)

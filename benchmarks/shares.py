"""Does a share live beside one that takes the whole GPU? python -m benchmarks.shares [--mps]

It needs an NVIDIA GPU to itself. A share of 1/16 takes 90% of it, and a little later a share of
half asks for 45%. Without Skerry, the second always fails.
"""

import os
import sys
import time

from benchmarks.rig import Daemon, serving

DELAYS = 0, 2, 5, 10, 20, 50, 100  # ms
ROUNDS = 5
TAKE = """
import ctypes, sys, time
cuda, context, memory = ctypes.CDLL("libcuda.so.1"), ctypes.c_void_p(), ctypes.c_uint64()
assert not cuda.cuInit(0)
assert not cuda.cuDevicePrimaryCtxRetain(ctypes.byref(context), 0)
assert not cuda.cuCtxSetCurrent(context)
time.sleep(float(sys.argv[2]) - time.time())
sys.exit(cuda.cuMemAlloc_v2(ctypes.byref(memory), ctypes.c_size_t(int(sys.argv[1])))
         or time.sleep(float(sys.argv[3])))
"""


def submit(daemon: Daemon, share: float, taken: float, at: float, seconds: float) -> str:
    command = [sys.executable, "-c", TAKE, str(int(taken)), str(at), str(seconds)]
    size = f"{int(share) >> 20}MB"
    jobspec = {"command": command, "gpu_memory": size, "environment": dict(os.environ)}
    return str(daemon.call("POST", "/v1/jobs", jobspec)["id"])


def neighbour_lives(daemon: Daemon, memory: int, delay: float) -> bool:
    at = time.time() + 1.5
    greedy = submit(daemon, memory / 16, 0.9 * memory, at, 2)
    honest = submit(daemon, memory / 2, 0.45 * memory, at + delay, 0)
    ends = [daemon.call("GET", f"/v1/jobs/{job}?wait=60")["result"] for job in (greedy, honest)]
    assert ends[0] == "FAILED"
    return bool(ends[1] == "COMPLETED")


def main() -> None:
    with serving(*sys.argv[1:]) as daemon:
        (gpu,) = daemon.call("GET", "/v1/resources")["nodes"][0]["gpus"]
        for delay in DELAYS:
            lived = [neighbour_lives(daemon, gpu["memory"], delay / 1000) for _ in range(ROUNDS)]
            print(f"{delay:4} ms later: it lived {sum(lived)} times of {ROUNDS}", flush=True)


if __name__ == "__main__":
    main()

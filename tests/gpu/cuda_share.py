"""A job for the tests of shares: holds GPU memory, runs a kernel, and prints JSON.

usage: cuda_share.py MIB [FILE]   It then waits until FILE exists, and runs the kernel again.
"""

import ctypes
import json
import sys
import time
from pathlib import Path

from cuda_kernel import made, run_kernel, visible_gpus

MULTIPROCESSOR_COUNT = 16


def main():
    gpus = visible_gpus()
    result = run_kernel()
    made("cuMemAlloc_v2", ctypes.c_uint64, ctypes.c_size_t(int(sys.argv[1]) << 20))
    processors = made("cuDeviceGetAttribute", ctypes.c_int, MULTIPROCESSOR_COUNT, 0).value
    print(json.dumps({"gpus": gpus, "result": result, "processors": processors}), flush=True)
    while sys.argv[2:] and not Path(sys.argv[2]).exists():
        time.sleep(0.05)
    assert run_kernel() == result


if __name__ == "__main__":
    main()

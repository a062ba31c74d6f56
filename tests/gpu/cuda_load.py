"""A job for the real-GPU tests: holds memory, and works for a part of the time until it is killed.

usage: cuda_load.py MEGABYTES PART   It prints its pid once it works. A PART of "fault" has it
write through a null pointer instead.
"""

import ctypes
import os
import sys
import time

from cuda_kernel import DOUBLE_EACH_INDEX, call, made

SPIN_FOR_20_MS = b"""
.version 6.0
.target sm_50
.address_size 64
.visible .entry spin(.param .u64 unused) {
    .reg .u64 now, end;
    .reg .pred early;
    mov.u64 end, %globaltimer;
    add.u64 end, end, 20000000;
again:
    mov.u64 now, %globaltimer;
    setp.lt.u64 early, now, end;
    @early bra again;
    ret;
}
"""


def launcher(source, name):
    module = made("cuModuleLoadData", ctypes.c_void_p, source)
    kernel = made("cuModuleGetFunction", ctypes.c_void_p, module, name)
    null = ctypes.c_uint64(0)

    def launch():
        parameters = (ctypes.c_void_p * 1)(ctypes.addressof(null))
        call("cuLaunchKernel", kernel, 1, 1, 1, 1, 1, 1, 0, None, parameters, None)
        call("cuCtxSynchronize")

    return launch


def main(megabytes, part):
    call("cuInit", 0)
    call("cuCtxSetCurrent", made("cuDevicePrimaryCtxRetain", ctypes.c_void_p, 0))
    made("cuMemAlloc_v2", ctypes.c_uint64, ctypes.c_size_t(int(megabytes) << 20))
    if part == "fault":
        return launcher(DOUBLE_EACH_INDEX, b"twice")()
    spin = launcher(SPIN_FOR_20_MS, b"spin")
    print(os.getpid(), flush=True)
    while float(part):
        spin()
        time.sleep(0.02 / float(part) - 0.02)
    return time.sleep(600)


if __name__ == "__main__":
    main(*sys.argv[1:])

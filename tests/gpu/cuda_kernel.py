"""A job for the real-GPU tests: runs a CUDA kernel through the driver alone, and prints JSON.

usage: cuda_kernel.py [FILE]   It then keeps the GPU until FILE exists.
"""

import ctypes
import json
import os
import sys
import time
import uuid
from pathlib import Path

DOUBLE_EACH_INDEX = b"""
.version 6.0
.target sm_50
.address_size 64
.visible .entry twice(.param .u64 out) {
    .reg .b32 index, doubled;
    .reg .b64 base, offset;
    ld.param.u64 base, [out];
    mov.u32 index, %tid.x;
    shl.b32 doubled, index, 1;
    mul.wide.u32 offset, index, 4;
    add.s64 base, base, offset;
    st.u32 [base], doubled;
    ret;
}
"""
THREADS = 8
cuda = ctypes.CDLL("libcuda.so.1")


def call(name, *arguments):
    if status := getattr(cuda, name)(*arguments):
        sys.exit(f"{name} failed with CUDA error {status}")


def made(name, kind, *arguments):
    result = kind()
    call(name, ctypes.byref(result), *arguments)
    return result


def visible_gpus():
    if cuda.cuInit(0):
        return []
    count = made("cuDeviceGetCount", ctypes.c_int).value
    raw = (made("cuDeviceGetUuid", ctypes.c_ubyte * 16, device) for device in range(count))
    return [f"GPU-{uuid.UUID(bytes=bytes(each))}" for each in raw]


def run_kernel():
    call("cuCtxSetCurrent", made("cuDevicePrimaryCtxRetain", ctypes.c_void_p, 0))
    module = made("cuModuleLoadData", ctypes.c_void_p, DOUBLE_EACH_INDEX)
    kernel = made("cuModuleGetFunction", ctypes.c_void_p, module, b"twice")
    size = ctypes.c_size_t(4 * THREADS)
    memory = made("cuMemAlloc_v2", ctypes.c_uint64, size)
    parameters = (ctypes.c_void_p * 1)(ctypes.addressof(memory))
    call("cuLaunchKernel", kernel, 1, 1, 1, THREADS, 1, 1, 0, None, parameters, None)
    return list(made("cuMemcpyDtoH_v2", ctypes.c_uint32 * THREADS, memory, size))


def main():
    gpus = visible_gpus()
    report = {"gpus": gpus, "result": run_kernel() if gpus else None}
    print(json.dumps(report | {"cpus": sorted(os.sched_getaffinity(0))}), flush=True)
    while sys.argv[1:] and not Path(sys.argv[1]).exists():
        time.sleep(0.05)


if __name__ == "__main__":
    main()

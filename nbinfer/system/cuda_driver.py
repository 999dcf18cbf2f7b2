"""Prints the cards as CUDA itself sees them: in its order, after CUDA_VISIBLE_DEVICES, and a MIG instance as a card.

It runs as a script in a process of its own, since a CUDA context would hold memory for as long as its process lives.
The arguments are the numbers of the cards whose free memory is wanted; only those get a context.
"""

from __future__ import annotations

import ctypes
import json
import sys
from typing import Any

_MAJOR, _MINOR = 75, 76  # CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_*


def describe(driver: ctypes.CDLL, number: int, measured: bool) -> dict[str, Any]:
    device, major, minor, name = ctypes.c_int(), ctypes.c_int(), ctypes.c_int(), ctypes.create_string_buffer(256)
    free, total, context = ctypes.c_size_t(), ctypes.c_size_t(), ctypes.c_void_p()
    statuses = [
        driver.cuDeviceGet(ctypes.byref(device), number),
        driver.cuDeviceGetName(name, len(name), device),
        driver.cuDeviceGetAttribute(ctypes.byref(major), _MAJOR, device),
        driver.cuDeviceGetAttribute(ctypes.byref(minor), _MINOR, device),
        driver.cuDeviceTotalMem_v2(ctypes.byref(total), device),
    ]
    if any(statuses):
        sys.exit(f"CUDA cannot describe card {number}: {statuses}")
    # A card that has no room for a context has none free. What a context takes, the engine's will take too.
    if measured and not driver.cuDevicePrimaryCtxRetain(ctypes.byref(context), device):
        driver.cuCtxSetCurrent(context)
        driver.cuMemGetInfo_v2(ctypes.byref(free), ctypes.byref(ctypes.c_size_t()))
    capability = major.value, minor.value
    return {"model": name.value.decode(), "capability": capability, "total": total.value, "free": free.value}


def main(measured: list[str]) -> None:
    driver, count = ctypes.CDLL("libcuda.so.1"), ctypes.c_int()
    if not driver.cuInit(0):  # it fails where no card is visible
        driver.cuDeviceGetCount(ctypes.byref(count))
    print(json.dumps([describe(driver, number, str(number) in measured) for number in range(count.value)]))


if __name__ == "__main__":
    main(sys.argv[1:])

"""Tries a plan on the real launcher, with a driver that starts nothing."""

import contextlib
import ctypes
import functools
from typing import NamedTuple

import numpy as np

from tests.emulator import compiler

ACCEPTED, REFUSED = 0, 1


@functools.cache
def _library():
    # The assertions make an index beyond a vector, a span or a view fatal.
    files = ["../ffi/checking_driver.cc"]
    return ctypes.CDLL(compiler.host_library("checking_driver", files, "-D_GLIBCXX_ASSERTIONS"))


class Buffer(NamedTuple):
    address: int
    elements: int
    bits: int = 8
    is_result: bool = False


def apart(sizes, operands=2, first_address=4096):
    """Buffers of these many bytes, at made-up addresses far from each other."""
    return [
        Buffer(first_address + (index << 40), size, is_result=index >= operands)
        for index, size in enumerate(sizes)
    ]


def try_plan(steps, images, buffers, loads=0):
    fields = (ctypes.c_int64 * 4 * len(buffers))(*map(tuple, buffers))
    arguments = [steps, len(steps), images, len(images), fields, len(buffers), loads]
    return _library().try_plan(
        *(ctypes.c_size_t(x) if isinstance(x, int) else x for x in arguments)
    )


def counters_of(owners):
    """The address of the counter that a new handler gives each device and result's address."""
    pairs, found = np.array(owners, np.int64), np.zeros(len(owners), np.uint64)
    _library().find_counters(pairs.ctypes, ctypes.c_size_t(len(owners)), found.ctypes)
    return found.tolist()


def driver_calls():
    """What the last `try_plan` asked of the driver, with a bar between loading and running.

    L loads a library, A sets an attribute, F gets a function and K launches a kernel. Brackets
    enter and leave a context. M allocates memory and X frees it. < copies to that memory, and >
    from it. S waits for a stream, R gives a graph a reference, and ~ changes the mode of capture.
    C allocates counters, and 0 clears them.
    """
    _library().driver_calls.restype = ctypes.c_char_p
    return _library().driver_calls().decode()


@contextlib.contextmanager
def recording_graphs():
    """Each `try_plan` records a graph. It yields a function that destroys all of them."""
    _library().set_recording(True)
    try:
        yield _library().destroy_graphs
    finally:
        _library().set_recording(False)

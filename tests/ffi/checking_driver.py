"""Tries a plan on the real launcher, with a driver that starts nothing."""

import ctypes
import functools

from tests.emulator import compiler

ACCEPTED, REFUSED = 0, 1


@functools.cache
def _library():
    # The assertions make an index beyond a vector, a span or a view fatal.
    files = ["../ffi/checking_driver.cc"]
    return ctypes.CDLL(compiler.host_library("checking_driver", files, "-D_GLIBCXX_ASSERTIONS"))


def try_plan(steps, images, sizes, first_address=4096):
    arguments = [steps, len(steps), images, len(images)]
    arguments += [(ctypes.c_int64 * len(sizes))(*sizes), len(sizes), first_address]
    return _library().try_plan(
        *(ctypes.c_size_t(x) if isinstance(x, int) else x for x in arguments)
    )

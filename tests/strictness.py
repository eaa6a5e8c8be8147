"""`pytest -p tests.strictness`: our code runs as it does for a user who has made promotion strict.

The programs in the tests, examples and benchmarks broadcast and mix dtypes freely. So the settings
follow the call stack: they are strict from each call of the package's code, and standard again from
each call of such a program.
"""

import contextlib
import inspect
import sys
import threading
from pathlib import Path

import jax
import pytest

import jax_cutlass

_FOLDERS = {str(Path(jax_cutlass.__file__).parent): True} | {
    str(Path(__file__).parents[1] / name): False for name in ("tests", "examples", "benchmarks")
}
_TOOL = 3
_calls = threading.local()


def _is_ours(code):
    """None for code that keeps its caller's settings, as a generator must."""
    if code.co_flags & inspect.CO_GENERATOR or code.co_filename == __file__:
        return None
    return next((own for path, own in _FOLDERS.items() if code.co_filename.startswith(path)), None)


def _enter(code, _):
    if (is_ours := _is_ours(code)) is None:
        return sys.monitoring.DISABLE
    stack, settings = vars(_calls).setdefault("stack", [(None, False, None)]), None
    if is_ours != stack[-1][1]:
        settings = contextlib.ExitStack()
        settings.enter_context(jax.numpy_dtype_promotion("strict" if is_ours else "standard"))
        settings.enter_context(jax.numpy_rank_promotion("raise" if is_ours else "allow"))
    stack.append((code, is_ours, settings))
    return None


def _unwind(code, *_):
    stack = vars(_calls).get("stack")
    if stack and stack[-1][0] is code and (settings := stack.pop()[2]):
        settings.close()


def _leave(code, *_):
    return sys.monitoring.DISABLE if _is_ours(code) is None else _unwind(code)


def pytest_configure():
    if sys.version_info < (3, 12):
        raise pytest.UsageError("tests.strictness needs Python 3.12 or later.")
    events = sys.monitoring.events
    callbacks = {events.PY_START: _enter, events.PY_RETURN: _leave, events.PY_UNWIND: _unwind}
    sys.monitoring.use_tool_id(_TOOL, "strict promotion")
    for event, callback in callbacks.items():
        sys.monitoring.register_callback(_TOOL, event, callback)
    sys.monitoring.set_events(_TOOL, sum(callbacks))


def pytest_unconfigure():
    if sys.version_info >= (3, 12):
        sys.monitoring.set_events(_TOOL, 0)

"""`--sample`: a part of each test's cases, so that CI stays short.

Of a test with several arguments, it keeps one case in three, or as many as it takes to run each
value of each argument. A test with one argument runs whole. The mark `sweep` says that a test's
cases differ little: it then keeps one in three for one argument, and half the usual for several.
The mark `slow` leaves a case out. It is for a long run of what shorter tests check in parts.
"""

import collections

import pytest

_ONE_IN = 3


def pytest_addoption(parser):
    parser.addoption("--sample", action="store_true", help="run a part of each test's cases")
    parser.addoption(
        "--all-sweeps",
        action="store_true",
        help="take every test for a sweep, with two cases of several arguments",
    )
    parser.addoption("--thin", action="store_true", help="keep one case of every third test")


def sample(cases):
    """`cases` are dicts of arguments. Returns the indices of those to keep."""
    values = [
        {(name, repr(value)) for name, value in case.items() if len(case) > 1} for case in cases
    ]
    # A stride of the golden ratio does not fall in step with any of the nested loops.
    order = sorted(range(len(cases)), key=lambda index: index * 0.618034 % 1)
    kept, missing = [], set().union(*values)
    while missing or len(kept) * _ONE_IN < len(cases):
        kept.append(max(order, key=lambda index: len(values[index] & missing)))
        order.remove(kept[-1])
        missing -= values[kept[-1]]
    return kept


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config, items):
    if not config.getoption("sample"):
        return
    dropped = {item for item in items if item.get_closest_marker("slow")}
    sweeps, all_sweep = collections.defaultdict(list), config.getoption("all_sweeps")
    for item in items:
        if hasattr(item, "callspec") and item not in dropped:
            sweeps[item.function].append(item)
    for cases in sweeps.values():
        is_sweep = all_sweep or cases[0].get_closest_marker("sweep")
        has_several = len(cases[0].callspec.params) > 1
        if is_sweep or has_several:
            kept = sample([case.callspec.params for case in cases])
            if is_sweep and has_several:
                kept = kept[: 2 if all_sweep else max(2, len(kept) // 2)]
            dropped |= set(cases) - {cases[index] for index in kept}
    if config.getoption("thin"):
        tests = {item.function: item for item in items if item not in dropped}
        dropped = set(items) - set(list(tests.values())[::_ONE_IN])
    config.hook.pytest_deselected(items=list(dropped))
    items[:] = [item for item in items if item not in dropped]

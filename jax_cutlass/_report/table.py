"""Builds the report that `explain` returns, and prints it as a table."""

import functools
import itertools
import os
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, overload

from jax.extend.core import JaxprEqn

from jax_cutlass._kernels.device import H100, Device
from jax_cutlass._report.chains import describe_chains
from jax_cutlass._report.places import Place, users_line
from jax_cutlass._report.products import nested_products
from jax_cutlass._report.records import Gemm, describe
from jax_cutlass._runtime.devices import target_device

_SHORT_NAMES = {
    "bfloat": "bf",
    "float8_": "",
    "float": "f",
    "uint": "u",
    "int": "i",
    "complex": "c",
}


@dataclass(frozen=True, repr=False)
class Report(Sequence[Gemm]):
    """A program's products, in order. It prints as a table, in which equal ones share a row."""

    _gemms: tuple[Gemm, ...]
    # The GPU that the kernels are chosen for.
    device: str

    @overload
    def __getitem__(self, index: int) -> Gemm: ...
    @overload
    def __getitem__(self, index: slice) -> Sequence[Gemm]: ...
    def __getitem__(self, index: int | slice) -> Gemm | Sequence[Gemm]:
        return self._gemms[index]

    def __len__(self) -> int:
        return len(self._gemms)

    def __repr__(self) -> str:
        ours = sum(gemm.config is not None for gemm in self._gemms)
        title = f"{len(self)} GEMM{'s' * (len(self) != 1)} for {self.device}"
        if not self._gemms:
            return f"{title}."
        rows: list[tuple[str, ...]] = [
            (
                "count",
                "M x N x K",
                "dtypes",
                "kernel",
                "gain, µs",
                "line",
                "fused operations, or why not",
            )
        ]
        counts = Counter((gemm, _cells(gemm)) for gemm in self._gemms)
        rows += [(str(count), *cells) for (_, cells), count in counts.items()]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
        return "\n".join([f"{title}: {ours} on jax_cutlass, {len(self) - ours} on XLA.", *lines])


def _cells(gemm: Gemm) -> tuple[str, ...]:
    def short(dtypes: Sequence[str]) -> str:
        text = ",".join(dtypes)
        for long, abbreviation in _SHORT_NAMES.items():
            text = text.replace(long, abbreviation)
        return text

    shape = f"{gemm.batch} of " * (gemm.batch != 1) + f"{gemm.m}x{gemm.n}x{gemm.k}"
    shape += f" in {gemm.groups} groups" * (gemm.groups is not None)
    counts = Counter(gemm.operations).items()
    operations = ", ".join(name + f" x{count}" * (count > 1) for name, count in counts)
    dtypes = f"{short(gemm.operand_dtypes)} -> {short(gemm.result_dtypes)}"
    gain = "" if gemm.gain is None else f"{1e6 * gemm.gain:.1f}"
    line = os.path.basename(re.sub(r"(:\d+)(:\d+)? \(.*\)$", r"\1", gemm.source))
    remark = gemm.reason or operations or "none"
    remark += f"; not in float8: {gemm.float8_reason}" * (gemm.float8_reason is not None)
    remark += f"; not chained: {gemm.chain_reason}" * (gemm.chain_reason is not None)
    return shape, dtypes, gemm.tiling or "XLA", gain, line, remark


def report_on(jaxpr: Any) -> Report:
    device = target_device()
    name = f"{device.name} (sm_{device.capability})" if device else "an assumed H100 (no GPU found)"
    chains = itertools.count()
    records = (
        _placed(gemm, nest, has_gain=not number)
        for nest in nested_products(jaxpr)
        for number, gemm in enumerate(_described(nest[-1], device or H100, chains))
    )
    return Report(tuple(records), name)


def _described(eqn: JaxprEqn, device: Device, chains: Iterator[int]) -> list[Gemm]:
    """`chains` numbers the kernels that run several products."""
    return describe_chains([eqn], device, chains) or [describe(eqn, device)]


def _placed(gemm: Gemm, nest: Sequence[JaxprEqn], *, has_gain: bool) -> Gemm:
    """Adds a product's line, scope and `fuse`'s notes to its record.

    A chain has one gain for all its products, so `has_gain` holds only for the first of them.
    """
    place = functools.reduce(Place.of, nest, Place())
    is_float8 = all(name.startswith("float8") for name in gemm.operand_dtypes)
    return replace(
        gemm,
        source=users_line(nest),
        scope=place.path,
        gain=place.gain if has_gain else None,
        float8_reason=None if is_float8 else place.float8_reason,
        chain_reason=place.chain_reason if gemm.chain is None else None,
    )

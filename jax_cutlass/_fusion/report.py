"""What `explain` returns."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, overload

from jax.extend import source_info_util
from jax.extend.core import JaxprEqn

from jax_cutlass._base.jaxprs import aval_of
from jax_cutlass._base.labels import Labels, labels_of
from jax_cutlass._epilogue.program import Program
from jax_cutlass._fusion.analysis.products import launched_problem, live_products
from jax_cutlass._kernels.config import GemmConfig, config_of
from jax_cutlass._kernels.device import H100, TOO_OLD, Device
from jax_cutlass._primitive.core import gemm_p
from jax_cutlass._primitive.dots import input_axes
from jax_cutlass._primitive.gemm_spec import GemmSpec
from jax_cutlass._primitive.reasons import LeftToXlaError, reason_of
from jax_cutlass._runtime.devices import target_device
from jax_cutlass._runtime.tuning import select

_NOT_UNDER_FUSE = "it is not under fuse"
_SHORT_NAMES = {
    "bfloat": "bf",
    "float8_": "",
    "float": "f",
    "uint": "u",
    "int": "i",
    "complex": "c",
}


@dataclass(frozen=True, kw_only=True)
class Gemm:
    """One matrix product in a program.

    Attributes:
        m, n, k, batch: Its sizes, on one device where the sharding is known.
        groups: How many groups divide the rows or the sum of a ragged product, or None.
        operand_dtypes: Of A and each B.
        result_dtypes: Of everything that it writes.
        source: The line that it came from.
        config: The whole choice of kernel, or None if XLA runs it.
        tiling: The same choice, in words.
        operations: What the epilogue computes, in order, and then its reductions.
        reason: Why XLA runs it, or None.
    """

    m: int
    n: int
    k: int
    batch: int
    groups: int | None = None
    operand_dtypes: tuple[str, ...]
    result_dtypes: tuple[str, ...]
    source: str = field(compare=False)
    config: GemmConfig | None = None
    tiling: str | None = None
    operations: tuple[str, ...] = ()
    reason: str | None = None

    @property
    def kernel(self) -> str:
        """Which main loop runs it: "hopper", "warp" or "simt". Otherwise "xla"."""
        return "xla" if self.config is None else str(self.config.kernel)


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
        rows = [("count", "M x N x K", "dtypes", "kernel", "fused operations, or why not")]
        rows += [(str(count), *_cells(gemm)) for gemm, count in Counter(self._gemms).items()]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
        return "\n".join([f"{title}: {ours} on jax_cutlass, {len(self) - ours} on XLA.", *lines])


def _cells(gemm: Gemm) -> tuple[str, str, str, str]:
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
    return shape, dtypes, gemm.tiling or "XLA", gemm.reason or operations or "none"


def report_on(jaxpr: Any) -> Report:
    device = target_device()
    name = f"{device.name} (sm_{device.capability})" if device else "an assumed H100 (no GPU found)"
    return Report(tuple(_describe(eqn, device or H100) for eqn in live_products(jaxpr)), name)


def _describe(eqn: JaxprEqn, device: Device) -> Gemm:
    if eqn.primitive is not gemm_p:
        a, b, *grouping = input_axes(eqn)
        sizes = {
            label: size
            for axes, atom in zip((a, b), eqn.invars, strict=False)
            for label, size in zip(axes, aval_of(atom).shape, strict=True)
            if label is not None
        }
        space = tuple(range(aval_of(eqn.outvars[0]).ndim))
        plain = _plain(eqn, labels_of(a), labels_of(b), space, sizes, 1)
        groups = aval_of(eqn.invars[2]).shape[-1] if grouping else None
        return replace(plain, groups=groups, reason=reason_of(eqn) or _NOT_UNDER_FUSE)

    spec: GemmSpec = eqn.params["spec"]
    sizes = spec.sizes([aval_of(atom).shape for atom in eqn.invars])
    groups = sizes[spec.ragged.groups] if spec.ragged else None
    space = tuple(x for x in spec.space if not spec.ragged or x != spec.ragged.groups)
    try:
        if not device.has_kernels:
            raise LeftToXlaError(TOO_OLD)
        local = launched_problem(eqn)
    except LeftToXlaError as error:
        return replace(
            _plain(eqn, spec.a, spec.b, space, sizes, spec.products),
            groups=groups,
            reason=str(error),
        )
    tiling = select(local.folded.problem, spec.config, device)
    reductions = [result.reducer.name for result in local.spec.results if result.reducer]
    return replace(
        _plain(eqn, local.spec.a, local.spec.b, space, sizes | local.folded.sizes, spec.products),
        groups=groups,
        config=config_of(tiling),
        tiling=str(tiling),
        operations=(*_operations(local.spec.program), *(f"reduce_{name}" for name in reductions)),
    )


def _plain(
    eqn: JaxprEqn, a: Labels, b: Labels, space: Labels, sizes: dict[int, Any], products: int
) -> Gemm:
    """A record of sizes and dtypes alone, from the labels of A, B and the product."""

    def size(in_a: bool, in_b: bool, in_space: bool) -> Any:
        return math.prod(
            size
            for label, size in sizes.items()
            if (label in a, label in b, label in space) == (in_a, in_b, in_space)
        )

    return Gemm(
        m=size(True, False, True),
        n=size(False, True, True),
        k=size(True, True, False),
        batch=size(True, True, True) * size(False, False, True),
        operand_dtypes=tuple(str(aval_of(atom).dtype) for atom in eqn.invars[: 1 + products]),
        result_dtypes=tuple(str(aval_of(var).dtype) for var in eqn.outvars),
        source=source_info_util.summarize(eqn.source_info),
    )


def _operations(program: Program) -> Iterator[str]:
    """Casts are left out, as the dtypes show those that matter."""
    for node in program.without_rules().nodes:
        if node.arguments and node.operation != "convert_element_type":
            yield node.operation

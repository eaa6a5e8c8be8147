"""Builds the record of one product, which `explain` returns and `take` is given."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any

from jax.extend.core import JaxprEqn

from jax_cutlass._base.jaxprs import aval_of
from jax_cutlass._base.labels import Labels, labels_of
from jax_cutlass._epilogue.program import Program
from jax_cutlass._kernels.config import GemmConfig, config_of
from jax_cutlass._kernels.device import TOO_OLD, Device
from jax_cutlass._kernels.outpaced import OUTPACED
from jax_cutlass._primitive.core import gemm_p
from jax_cutlass._primitive.dots import input_axes
from jax_cutlass._primitive.gemm_spec import GemmSpec
from jax_cutlass._primitive.notes import LeftToXlaError, reason_of
from jax_cutlass._report.products import launched_problem
from jax_cutlass._runtime.tuning import select

_NOT_UNDER_FUSE = "it is not under fuse"


@dataclass(frozen=True, kw_only=True)
class Gemm:
    """One matrix product in a program.

    Attributes:
        m, n, k, batch: Its sizes, on one device where the sharding is known.
        groups: How many groups divide the rows or the sum of a ragged product, or None.
        operand_dtypes: The dtypes of A and of each B.
        result_dtypes: The dtypes of everything that it writes.
        source: The line that it came from, outside JAX and the libraries of layers.
        scope: Its path of `jax.named_scope`s, joined by slashes.
        gain: The seconds that `fuse` expects our kernel to save, or None if it made no estimate.
        config: The whole choice of kernel, or None if XLA runs it.
        tiling: The same choice, in words.
        operations: What the epilogue computes, in order, and then its reductions.
        chain: A number that chained products share if one kernel runs them, or else None.
        reason: Why XLA runs it, or None.
        float8_reason: Why `fuse(float8=...)` did not put it in float8, or None.
        chain_reason: Why `fuse` did not chain it with the products next to it, or None.
    """

    m: int
    n: int
    k: int
    batch: int
    groups: int | None = None
    operand_dtypes: tuple[str, ...]
    result_dtypes: tuple[str, ...]
    source: str = field(default="", compare=False)
    scope: str = field(default="", compare=False)
    gain: float | None = field(default=None, compare=False)
    config: GemmConfig | None = None
    tiling: str | None = None
    operations: tuple[str, ...] = ()
    chain: int | None = field(default=None, compare=False)
    reason: str | None = None
    float8_reason: str | None = None
    chain_reason: str | None = field(default=None, compare=False)

    @property
    def kernel(self) -> str:
        """What runs the product: "hopper", "mixed", "warp", "simt", "thin", "chain" or "xla"."""
        if self.chain is not None:
            return "chain"
        return "xla" if self.config is None else str(self.config.kernel)


def describe(eqn: JaxprEqn, device: Device) -> Gemm:
    """Returns a product's record, without the fields that depend on where it is."""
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
        if local.is_outpaced(device):
            raise LeftToXlaError(OUTPACED)
    except LeftToXlaError as error:
        return replace(
            _plain(eqn, spec.a, spec.b, space, sizes, spec.products),
            groups=groups,
            reason=str(error),
        )
    tiling = select(local.folded.problem, spec.config, device)
    reductions = [result.reducer.name for result in local.spec.results if result.reducer]
    sizes |= local.folded.sizes | dict(spec.unpadded)
    plain = _plain(eqn, local.spec.a, local.spec.b, space, sizes, spec.products)
    return replace(
        plain,
        k=plain.k + sum(term[0].columns for term in local.folded.problem.later_terms),
        groups=groups,
        config=config_of(tiling),
        tiling=str(tiling),
        operations=(*operations_of(local.spec.program), *(f"reduce_{name}" for name in reductions)),
    )


def _plain(
    eqn: JaxprEqn, a: Labels, b: Labels, space: Labels, sizes: dict[int, Any], products: int
) -> Gemm:
    """Returns a record of sizes and dtypes alone, from the labels of A, B and the product."""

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
    )


def operations_of(program: Program) -> Iterator[str]:
    """Yields an epilogue's operations without casts, as the dtypes show those that matter."""
    for node in program.without_rules().nodes:
        if node.arguments and node.operation != "convert_element_type":
            yield node.operation

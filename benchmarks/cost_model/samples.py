"""The products that a profile is fitted to, and the file that holds their times."""

import csv
import dataclasses
import random
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jax_cutlass import GemmConfig, cutlass_gemm
from jax_cutlass._kernels.device import Device
from jax_cutlass._kernels.problem import Problem
from jax_cutlass._report.products import problems_in


class Operands(NamedTuple):
    bias: jax.Array
    # Of the product's shape: three in bfloat16, and two in float32.
    matrix: jax.Array
    second: jax.Array
    third: jax.Array
    wide: jax.Array
    second_wide: jax.Array


def _narrow(*results: jax.Array) -> list[jax.Array]:
    return [result.astype(jnp.bfloat16) for result in results]


def _with_sums(result: jax.Array) -> list[jax.Array]:
    return [result, result.sum(0)]


EPILOGUES: dict[str, Callable[[jax.Array, Operands], list[jax.Array]]] = {
    "none": lambda z, o: _narrow(z),
    "gelu": lambda z, o: _narrow(jax.nn.gelu(z + o.bias)),
    "residual": lambda z, o: _narrow(z + o.bias + o.matrix),
    "two results": lambda z, o: _narrow(z, jax.nn.silu(z) * o.matrix),
    "column sums": lambda z, o: _narrow(*_with_sums(z * o.matrix)),
    "gate's gradient": lambda z, o: _narrow(
        (z + o.third) * jax.nn.silu(o.matrix), (z + o.third) * o.second * jax.nn.sigmoid(o.matrix)
    ),
    "float32 results": lambda z, o: [z + o.bias, jnp.tanh(z + o.bias)],
    "float32 gradient": lambda z, o: [z * o.wide, *_with_sums(z * jnp.exp(o.wide) + o.second_wide)],
}
# A is bfloat16, and B int8.
_INT8_WEIGHTS = "int8 weights"


@dataclass(frozen=True)
class Sample:
    m: int
    n: int
    k: int
    # As in BLAS: T for a factor that is stored transposed.
    layout: str
    # Of both factors, or `_INT8_WEIGHTS`.
    dtype: str
    epilogue: str

    @classmethod
    def draw(cls, generator: random.Random) -> "Sample":
        def size(least: float, greatest: float, step: int) -> int:
            return int(2 ** generator.uniform(least, greatest)) // step * step

        dtype = generator.choice(["bfloat16"] * 10 + ["float32", "float8_e4m3fn"])
        layout = generator.choice(["NN", "NN", "NT", "TN"]) if dtype == "bfloat16" else "NT"
        epilogue = generator.choice(["none"] * 6 + list(EPILOGUES))
        # Rows start on a line of L2, or they do not.
        step = generator.choice([128, 16 if "float8" in dtype else 8])
        kind = generator.choice(
            ["any"] * 13 + ["weight gradient"] * 2 + ["thin", "decoding", "odd"]
        )
        if kind == "odd":
            return cls(size(9, 14, 1), size(8, 12, 1) | 1, size(6, 11, 64), "NT", dtype, epilogue)
        if kind == "decoding":
            sizes = size(0, 6, 1), size(10, 14, 128), size(11, 14, 128)
            return cls(*sizes, generator.choice(["NN", "NT"]), _INT8_WEIGHTS, epilogue)
        if kind == "thin":
            n, k = generator.randint(2, 16), generator.randint(2, 16)
            return cls(size(16, 22, 1), n, k, "NN", generator.choice([dtype, "float32"]), epilogue)
        if kind == "weight gradient":
            sizes = size(9.5, 12.5, 128), size(9.5, 12.5, 128), size(12, 15, 128)
            return cls(*sizes, "TN", "bfloat16", "none")
        m = size(4, 14, 8)
        m = m // step * step or m
        return cls(m, size(8, 14, step), size(7, 14, step), layout, dtype, epilogue)

    def program(self, config: GemmConfig | None = None) -> Callable[..., Any]:
        return lambda a, b, *operands: cutlass_gemm(
            a,
            b,
            transpose_a=self.layout[0] == "T",
            transpose_b=self.layout[1] == "T",
            epilogue=lambda z: EPILOGUES[self.epilogue](z, Operands(*operands)),
            config=config,
        )

    def shapes(self) -> list[jax.ShapeDtypeStruct]:
        a = (self.m, self.k) if self.layout[0] == "N" else (self.k, self.m)
        b = (self.k, self.n) if self.layout[1] == "N" else (self.n, self.k)
        dtypes = ("bfloat16", "int8") if self.dtype == _INT8_WEIGHTS else (self.dtype,) * 2
        factors = list(map(jax.ShapeDtypeStruct, (a, b), dtypes))
        matrices = [(self.m, self.n)] * 5
        kinds = ["bfloat16"] * 4 + ["float32"] * 2
        return factors + list(map(jax.ShapeDtypeStruct, [(self.n,), *matrices], kinds))

    def problem(self) -> Problem:
        (local,) = problems_in(jax.make_jaxpr(self.program())(*self.shapes()))
        return local.folded.problem


# Each sample's seconds under each config.
Times = dict[Sample, dict[GemmConfig, float]]

_SIZES = ("tile_m", "tile_n", "stages", "split_k")
_FLAGS = ("swap_operands", "split_last_wave", "split_in_cluster")
_COLUMNS = (
    *(field.name for field in dataclasses.fields(Sample)),
    *("kernel", "schedule", "cluster", *_SIZES, *_FLAGS, "microseconds"),
)


def write(path: Path, device: Device, times: Times) -> None:
    """The first line is the card, as JSON. The rest is CSV, with a line for each measurement."""
    with path.open("w", newline="") as file:
        file.write(device.to_json() + "\n")
        csv.writer(file, lineterminator="\n").writerows([_COLUMNS, *_lines(times)])


def _lines(times: Times) -> Iterable[list[Any]]:
    for sample, own in times.items():
        for config, seconds in own.items():
            cluster = "x".join(map(str, config.cluster or ()))
            sizes = [getattr(config, name) for name in _SIZES]
            choice = [config.kernel, config.schedule, cluster, *sizes]
            choice += [1 if getattr(config, name) else None for name in _FLAGS]
            yield [*dataclasses.astuple(sample), *choice, f"{1e6 * seconds:.4g}"]


def read(path: Path) -> tuple[Device, Times]:
    card, *lines = path.read_text().splitlines()
    times: Times = {}
    for line in csv.DictReader(lines):
        m, n, k = (int(line[name]) for name in "mnk")
        sample = Sample(m, n, k, line["layout"], line["dtype"], line["epilogue"])
        fields: dict[str, Any] = {name: int(line[name]) for name in _SIZES if line[name]}
        fields |= {name: True for name in _FLAGS if line.get(name)}
        fields |= {name: line[name] or None for name in ("kernel", "schedule")}
        if line["cluster"]:
            fields["cluster"] = tuple(map(int, line["cluster"].split("x")))
        times.setdefault(sample, {})[GemmConfig(**fields)] = float(line["microseconds"]) / 1e6
    return Device.from_json(card), times

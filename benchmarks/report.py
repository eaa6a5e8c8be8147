"""Writes a run as a table and as JSON."""

import dataclasses
import json
import statistics
from collections.abc import Sequence
from pathlib import Path

import jax

import jax_cutlass
from benchmarks.comparison import Comparison

HEADER = """\
| Group | Work | Baseline, µs | Ours, µs | Speed-up | Range | Target | Timed by |
|---|---|--:|--:|--:|--:|--:|---|"""


def table_line(row: Comparison) -> str:
    speedup = f"{row.speedup:.3f}" + " (short)" * (row.speedup < row.target)
    return (
        f"| {row.group} | {row.name} | {row.xla.microseconds:.1f} | {row.ours.microseconds:.1f} "
        f"| {speedup} | {row.least:.2f} to {row.greatest:.2f} | {row.target:.2f} | {row.method} |"
    )


def footer(rows: Sequence[Comparison]) -> str:
    text = f"{jax.devices()[0].device_kind}, JAX {jax.__version__}."
    if plain := [row.speedup for row in rows if row.group == "plain"]:
        mean = statistics.geometric_mean(plain)
        text += f" The geometric mean of the {len(plain)} plain rows is {mean:.3f}."
    return text


def write(folder: Path, rows: Sequence[Comparison]) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    table = "\n".join([HEADER, *map(table_line, rows), "", footer(rows), ""])
    (folder / "results.md").write_text(table, encoding="utf-8")
    run = {
        "card": jax.devices()[0].device_kind,
        "jax": jax.__version__,
        "jax_cutlass": jax_cutlass.__version__,
        "rows": list(map(dataclasses.asdict, rows)),
    }
    (folder / "results.json").write_text(json.dumps(run, indent=1) + "\n", encoding="utf-8")

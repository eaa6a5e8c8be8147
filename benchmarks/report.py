"""Writes a run as a table and as JSON."""

import dataclasses
import json
import statistics
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import jax

import jax_cutlass
from benchmarks.comparison import Comparison
from benchmarks.row import DEFAULT, SETTINGS

HEADER = """\
| Group | Work | Ours, µs | Baseline, µs | Speed-up | Range | Without Triton, µs | Speed-up | Memory | Timed by |
|---|---|--:|--:|--:|--:|--:|--:|--:|---|"""  # noqa: E501


def table_line(row: Comparison) -> str:
    default, other = row.outcomes.values()
    cells = [
        row.group,
        row.name,
        f"{default.ours.microseconds:.1f}",
        f"{default.xla.microseconds:.1f}",
        f"{default.speedup:.3f}",
        f"{default.least:.2f} to {default.greatest:.2f}",
        f"{other.xla.microseconds:.1f}",
        f"{other.speedup:.3f}",
        f"{max(default.memory, other.memory):.3f}",
        row.method,
    ]
    return f"| {' | '.join(cells)} |"


def footer(rows: Sequence[Comparison]) -> str:
    """The card, the plain rows' mean, decoding's bandwidth, and each row short of its target."""
    lines = [f"{jax.devices()[0].device_kind}, JAX {jax.__version__}."]
    if plain := [row for row in rows if row.group == "plain"]:
        for setting in SETTINGS:
            mean = statistics.geometric_mean(row.outcomes[setting].speedup for row in plain)
            lines.append(f"Geometric mean of the {len(plain)} plain rows, {setting}: {mean:.3f}.")
    for row in (row for row in rows if row.group == "decoding"):
        lines.append(f"Share of the card's bandwidth: {row.name}: {row.bandwidth_share:.0%}.")
    times = {row.name: row.outcomes[DEFAULT].ours.microseconds for row in rows}
    for row in rows:
        lines += [f"Short: {row.group}, {row.name}: {miss}." for miss in _misses(row, times)]
    return "\n".join(lines)


def _misses(row: Comparison, times: Mapping[str, float]) -> Iterator[str]:
    time = row.outcomes[DEFAULT].ours.microseconds
    if row.most_microseconds is not None and time > row.most_microseconds:
        yield f"{time:.1f} µs against {row.most_microseconds:.0f}"
    if row.most_times is not None:
        most, other = row.most_times
        if other in times and time > most * times[other]:
            yield f"{time / times[other]:.2f} times as long as {other}, against {most:.2f}"
    for setting, outcome in row.outcomes.items():
        target, suffix = (row.target, "") if setting == DEFAULT else (row.floor, f", {setting}")
        if outcome.speedup < target:
            yield f"{outcome.speedup:.3f} against {target:.2f}{suffix}"
        if row.memory_target is not None and outcome.memory > row.memory_target:
            yield f"memory {outcome.memory:.3f} against {row.memory_target:.2f}{suffix}"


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

"""Times jax_cutlass against XLA on the attached GPU, and writes a table and JSON."""

import argparse
import importlib.util
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jax

from benchmarks import (
    attention,
    chains,
    decoding,
    epilogues,
    expert_layers,
    float8,
    grouped,
    language_models,
    library_models,
    products,
    programs,
    quantized,
    report,
    row_statistics,
    training,
)
from benchmarks.comparison import compare, compile_row, compile_under_each_setting

ROWS = [
    *products.ROWS,
    *epilogues.ROWS,
    *quantized.ROWS,
    *decoding.ROWS,
    *row_statistics.ROWS,
    *training.ROWS,
    *grouped.ROWS,
    *language_models.ROWS,
    *library_models.ROWS,
    *float8.ROWS,
    *programs.ROWS,
    *attention.ROWS,
    *chains.ROWS,
    *expert_layers.ROWS,
]
GROUPS = list(dict.fromkeys(row.group for row in ROWS))


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    # The whole programs are slow to compile, so they run only on request.
    usual = [group for group in GROUPS if group not in ("llama", "float8", "programs")]
    parser.add_argument("--groups", nargs="+", choices=GROUPS, default=usual)
    parser.add_argument("--rounds", type=int, default=7, help="at least 5 (default: 7)")
    parser.add_argument("--output", type=Path, default=Path("benchmark-results"), help="a folder")
    parser.add_argument("--fuse", action="store_true", help="time XLA's programs under fuse")
    options = parser.parse_args()
    if options.rounds < 5:
        parser.error(f"--rounds is {options.rounds}, but must be at least 5")
    if jax.default_backend() != "gpu":
        parser.error(f"it needs a GPU, and JAX's backend is {jax.default_backend()}")
    for group in ("grouped", "against-torch"):
        if group in options.groups and not importlib.util.find_spec("torch"):
            print(f"The group `{group}` is left out, as it needs PyTorch.", file=sys.stderr)
            options.groups.remove(group)

    rows = [
        row.under_fuse() if options.fuse else row for row in ROWS if row.group in options.groups
    ]
    # One at a time, as a busy host misleads XLA's autotuner into picking slower kernels.
    baselines = [compile_under_each_setting(row, row.xla) for row in rows]
    # The last rows take the longest to compile, so they start first.
    with ThreadPoolExecutor(8) as pool:
        compiled_rows = list(pool.map(compile_row, rows[::-1], baselines[::-1]))[::-1]
    print(report.HEADER)
    comparisons = []
    for compiled in compiled_rows:
        comparisons.append(compare(compiled, options.rounds))
        print(report.table_line(comparisons[-1]), flush=True)
        report.write(options.output, comparisons)
    print(f"\n{report.footer(comparisons)}")


if __name__ == "__main__":
    main()

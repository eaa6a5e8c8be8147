"""Draws a run's speed-ups, from its results.json."""

import argparse
import json
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.chart", description=__doc__)
    parser.add_argument("results", type=Path)
    parser.add_argument("picture", type=Path, help="an .svg or .png file")
    options = parser.parse_args()
    run = json.loads(options.results.read_bytes())
    rows = run["rows"]
    names = [f"{row['group']}: {row['name']}" for row in rows]

    matplotlib.rcParams.update({"svg.fonttype": "none", "font.size": 8})
    figure = Figure(figsize=(9, 1 + 0.22 * len(rows)), layout="constrained")
    axes = figure.subplots()
    for offset, setting, color in [(-0.2, "default", "#4c86b6"), (0.2, "no Triton", "#e0a458")]:
        gains = [row["outcomes"][setting]["speedup"] - 1 for row in rows]
        places = [index + offset for index in range(len(rows))]
        axes.barh(places, gains, height=0.4, left=1, color=color, label=setting)
    axes.set_yticks(range(len(rows)), names)
    axes.set_xscale("log", base=2)
    axes.xaxis.set_major_formatter("{x:g}")
    axes.axvline(1, color="grey", linewidth=0.7)
    axes.set(ylim=(len(rows) - 0.4, -0.6), xlabel=f"Speed-up on {run['card']}")
    axes.legend(title="XLA's flags")
    figure.savefig(options.picture, metadata={"Date": None})


if __name__ == "__main__":
    main()

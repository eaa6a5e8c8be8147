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
    figure = Figure(figsize=(9, 1 + 0.19 * len(rows)), layout="constrained")
    axes = figure.subplots()
    axes.barh(names, [row["speedup"] for row in rows], color="#4c86b6", label="measured")
    axes.plot([row["target"] for row in rows], names, "|", color="black", label="target")
    axes.axvline(1, color="grey", linewidth=0.7)
    axes.set(ylim=(len(rows) - 0.4, -0.6), xlabel=f"Speed-up on {run['card']}")
    axes.legend()
    figure.savefig(options.picture, metadata={"Date": None})


if __name__ == "__main__":
    main()

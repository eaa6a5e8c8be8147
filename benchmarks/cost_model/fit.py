"""Fits a card's profile to its measurements, and reports the error on shapes left out of the fit.

It needs no GPU. The card's rates and XLA's costs are not fitted, and stay as they were.
"""

import argparse
import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from scipy.optimize import least_squares

from benchmarks.cost_model import samples
from benchmarks.timing import SHORT_SECONDS
from jax_cutlass._kernels.device import Device
from jax_cutlass._kernels.heuristic import choose, doubted_seconds
from jax_cutlass._kernels.planning import estimated_seconds
from jax_cutlass._kernels.problem import Problem
from jax_cutlass._kernels.profiles.profile import Profile
from jax_cutlass._kernels.tiling import Tiling

_FITTED_GROUPS = ("memory", "epilogue", "hopper", "portable", "mixed", "thin")
_LEFT_OUT_ONE_IN = 4
# Doubling a constant costs as much as one estimate that is 20% off. So one that no measurement
# depends on keeps its value.
_STIFFNESS = 0.3
# An error beyond this counts in proportion and not squared, as it may be the card's noise.
_OUTLIER = 0.07
# The card's clock follows its power over seconds, so the configs of one product share a clock, and
# a short product's results stay in L2. These constants come from long runs instead.
_HELD_NAMES = """
    efficiency imbalance serve_energy read_energy thin_energy instruction_energy hot_bits promotion
    pingpong_promotion cooperative_instruction pingpong_instruction cooperative_tile pingpong_tile
    burst deferred table_byte column_scale run_scale
"""
_HELD = frozenset(_HELD_NAMES.split())


@dataclass(frozen=True)
class Measured:
    """One product's tilings, and the seconds that each took."""

    problem: Problem
    tilings: list[Tiling]
    seconds: np.ndarray

    def estimates(self, device: Device) -> np.ndarray:
        return np.array([estimated_seconds(self.problem, t, device) for t in self.tilings])

    def speed_of_pick(self, device: Device) -> float:
        ranks = [doubted_seconds(self.problem, tiling, device) for tiling in self.tilings]
        return float(self.seconds.min() / self.seconds[np.argmin(ranks)])

    def residuals(self, device: Device) -> np.ndarray:
        """The pick depends on how the fastest tilings differ, so those errors count most."""
        weights = (self.seconds.min() / self.seconds) ** 1.5
        if self.seconds.min() < SHORT_SECONDS:
            errors = np.log(self.estimates(device) / self.seconds)
            return weights * (1.2 * errors - 0.7 * errors.mean())
        # These shared one clock, which was neither the card's fastest nor its slowest.
        cool = replace(device.profile, hopper=replace(device.profile.hopper, hot_bits=math.inf))
        errors = np.log(self.estimates(replace(device, fitted=cool)) / self.seconds)
        return weights * 1.2 * (errors - errors.mean())


def measured_products(times: samples.Times, device: Device) -> list[Measured]:
    products = []
    for sample, own in times.items():
        problem = sample.problem()
        tilings = [choose(problem, config, device) for config in own]
        products.append(Measured(problem, tilings, np.array(list(own.values()))))
    return products


def log_errors(products: Sequence[Measured], device: Device) -> np.ndarray:
    return np.concatenate([np.log(each.estimates(device) / each.seconds) for each in products])


def fit(products: Sequence[Measured], device: Device, steps: int) -> Profile:
    """Starts from the device's profile, and finds a factor for each constant."""
    start = device.profile
    groups = {
        group: {name: v for name, v in vars(getattr(start, group)).items() if name not in _HELD}
        for group in _FITTED_GROUPS
    }

    def scaled(logarithms: np.ndarray, digits: int = 17) -> Profile:
        factors, changed = iter(np.exp(logarithms)), {}
        for group, values in groups.items():
            new = {name: float(f"{v * next(factors):.{digits}g}") for name, v in values.items()}
            changed[group] = replace(getattr(start, group), **new)
        return replace(start, **changed)

    def residuals(logarithms: np.ndarray) -> np.ndarray:
        changed = replace(device, fitted=scaled(logarithms))
        errors = [each.residuals(changed) for each in products]
        return np.concatenate([*errors, _STIFFNESS * logarithms])

    unchanged = np.zeros(sum(map(len, groups.values())))
    found = least_squares(residuals, unchanged, loss="soft_l1", f_scale=_OUTLIER, max_nfev=steps)
    return scaled(found.x, digits=3)


def table_line(name: str, products: Sequence[Measured], device: Device) -> str:
    errors = np.abs(np.expm1(log_errors(products, device)))
    speeds = [each.speed_of_pick(device) for each in products]
    return (
        f"| {name} | {len(products)} | {np.median(errors):.1%} | {np.quantile(errors, 0.9):.1%} "
        f"| {statistics.geometric_mean(speeds):.3f} | {min(speeds):.2f} |"
    )


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.cost_model.fit", description=__doc__)
    parser.add_argument("measurements", type=Path, help="from benchmarks.cost_model.measure")
    parser.add_argument("--output", type=Path, help="where to write the profile")
    parser.add_argument("--card", help="the part of the GPU's name that selects the profile")
    parser.add_argument("--steps", type=int, default=12, help="of the optimizer")
    options = parser.parse_args()
    if not options.measurements.is_file():
        parser.error(f"there is no file {options.measurements}")
    device, times = samples.read(options.measurements)
    if len(times) < _LEFT_OUT_ONE_IN:
        parser.error(f"it needs {_LEFT_OUT_ONE_IN} shapes or more, and the file has {len(times)}")

    products = measured_products(times, device)
    left_out = products[::_LEFT_OUT_ONE_IN]
    used = [each for index, each in enumerate(products) if index % _LEFT_OUT_ONE_IN]
    profile = replace(fit(used, device, options.steps), card=options.card or device.name)
    print("| | Shapes | Median error | 90th percentile | Pick over best measured | Worst pick |")
    print("|---|--:|--:|--:|--:|--:|")
    for name, group, own in [
        ("Present profile, shapes left out", left_out, device),
        ("New profile, shapes left out", left_out, replace(device, fitted=profile)),
        ("New profile, shapes fitted", used, replace(device, fitted=profile)),
    ]:
        print(table_line(name, group, own))
    if options.output:
        options.output.write_text(profile.to_json())


if __name__ == "__main__":
    main()

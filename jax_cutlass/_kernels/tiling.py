"""Every choice that makes a kernel, and a request that leaves some of them open."""

import math
from dataclasses import dataclass
from typing import Any, TypeVar

WARP_SCHEDULES = ("cooperative", "pingpong")
CLUSTERS = ((1, 1), (2, 1), (1, 2), (3, 1), (1, 3), (2, 2), (4, 1), (1, 4), (4, 2), (2, 4))
# The numbers of blocks for which a device says how many clusters run at once.
CLUSTER_SIZES = tuple(sorted(set(map(math.prod, CLUSTERS)) - {1}))


class UnfitError(ValueError):
    """A kernel cannot run a problem on a device. The message says why."""


@dataclass(frozen=True, kw_only=True)
class Request:
    """The fields of a `GemmConfig`, which documents and checks them. None leaves a choice open."""

    kernel: str | None = None
    split_k: int | None = None
    tile_m: int | None = None
    tile_n: int | None = None
    stages: int | None = None
    cluster: tuple[int, int] | None = None
    schedule: str | None = None
    swap_operands: bool | None = None
    split_last_wave: bool | None = None
    split_in_cluster: bool | None = None

    @property
    def splits_otherwise(self) -> bool:
        """Whether it asks for some split other than that of all tiles through a workspace."""
        return bool(self.split_last_wave or self.split_in_cluster)


@dataclass(frozen=True)
class WarpTile:
    """A warp's part of a tile, as the C++ Accumulators describe it."""

    rows: int
    columns: int
    # How many neighbouring rows, and neighbouring columns, one lane holds.
    row_run: int = 1
    column_run: int = 2
    # Whether a lane holds all the columns of its rows, as in the C++ RowAccumulators.
    has_whole_rows: bool = False

    @property
    def strip_rows(self) -> int:
        """The height of a slice, which is what the epilogue handles at a time."""
        return self.rows if self.has_whole_rows else max(16, 8 * self.row_run)


@dataclass(frozen=True)
class Tiling:
    """Every choice that makes a kernel."""

    # The name of the family.
    kernel: str
    tile_m: int
    tile_n: int
    tile_k: int
    stages: int
    warp_tile: WarpTile
    # How many columns the epilogue takes at a time, and how many such slices TMA loads ahead.
    slice_columns: int
    lookahead: int = 0
    # How many columns TMA loads beyond the tile, to make its boxes wide or its parts equal.
    overhang: int = 0
    cluster: tuple[int, int] = (1, 1)
    warp_schedule: str | None = None
    split_k: int = 1
    # Whether `split_k` is only for the tiles that would make a thin last wave.
    splits_last_wave: bool = False
    # Whether the ranges of K go to the blocks of one cluster, which need no second kernel.
    splits_in_cluster: bool = False
    # Whether it computes the transposed product. All other fields then describe that one.
    swaps_operands: bool = False
    # Whether TMA stores the results that are aligned for it.
    stores_by_tma: bool = False
    # Whether L2 then gives up their lines first, which keeps the factors there.
    results_pass: bool = False

    @property
    def warps(self) -> tuple[int, int]:
        """The warps along (M, N) that work on one tile."""
        return self.tile_m // self.warp_tile.rows, self.tile_n // self.warp_tile.columns

    @property
    def loaded_n(self) -> int:
        return self.tile_n + self.overhang

    def __str__(self) -> str:
        parts = [
            f"{self.kernel} {self.tile_m}x{self.tile_n}x{self.tile_k}",
            self.warp_schedule or "",
        ]
        parts += [f"cluster {self.cluster[0]}x{self.cluster[1]}"] * (self.cluster != (1, 1))
        parts += [f"{self.stages} stages"] * (self.stages > 0)
        kind = "last wave " * self.splits_last_wave + "cluster " * self.splits_in_cluster
        parts += [f"{kind}split {self.split_k}"] * (self.split_k > 1)
        parts += ["swapped"] * self.swaps_operands
        return ", ".join(filter(None, parts))


Choices = TypeVar("Choices", Request, Tiling)


def changed(choices: Choices, **fields: Any) -> Choices:
    """As `dataclasses.replace`, which would take a sixth of the search for a tiling."""
    copy = object.__new__(type(choices))
    vars(copy).update(vars(choices), **fields)
    return copy

"""What a user may ask of a kernel."""

import numbers
from dataclasses import dataclass, replace

from jax_cutlass._kernels.families import FAMILIES, families_for
from jax_cutlass._kernels.tiling import CLUSTERS, WARP_SCHEDULES, Request, Tiling


@dataclass(frozen=True, kw_only=True)
class GemmConfig(Request):
    """Overrides the choice of kernel. The heuristic fills in every field that is None.

    Attributes:
        kernel: The main loop: "hopper" (TMA and wgmma, sm_90 only), "mixed" (the same, for a
            quantised B), "warp" (mma.sync), "simt" (no tensor cores) or "thin" (a thread takes
            whole rows, for N and K up to 16).
        split_k: Into how many ranges K is split. A short K makes fewer.
        tile_m, tile_n: A block's tile of the product, up to 256. For "hopper", tile_m is 64, 128,
            192 or 256, and tile_n is a multiple of 8. For "warp" and "simt", both are powers of two
            from 16. For "mixed", tile_m is a multiple of 16, and tile_n is 64, 128 or 256.
        stages: How many tiles of K shared memory holds. "simt" has 2.
        cluster: For "hopper", the blocks along (M, N) that share loads. Each is 1, 2 or 4, with
            at most 8 in all, or they are (3, 1) or (1, 3). For "mixed", (1, 1) or (1, 2).
        schedule: For "hopper": in "cooperative" two warpgroups share each tile, and in "pingpong"
            one multiplies while the other runs the epilogue. "mixed" has both too.
        swap_operands: Whether to compute `(b.T @ a.T).T`, so that M gets tile_n's finer steps and N
            gets tile_m. None means False if a tile or a cluster is given.
        split_last_wave: Whether to split K only for the tiles that would make a thin last wave, if
            there are any. None means False if split_k is given.
        split_in_cluster: For "hopper" and "mixed", whether up to 8 blocks of a cluster take the
            ranges of K, and add them with no second kernel. None means False if split_k is given.
    """

    __module__ = "jax_cutlass"

    def __post_init__(self) -> None:
        if isinstance(self.cluster, list):
            object.__setattr__(self, "cluster", tuple(self.cluster))
        for name, choices in [
            ("kernel", tuple(FAMILIES)),
            ("schedule", WARP_SCHEDULES),
            ("cluster", CLUSTERS),
            ("swap_operands", (False, True)),
            ("split_last_wave", (False, True)),
            ("split_in_cluster", (False, True)),
        ]:
            value = getattr(self, name)
            if value is not None and value not in choices:
                raise ValueError(f"GemmConfig's {name} is {value!r}. Use one of {choices}.")
        for name, allowed, rule in [
            ("split_k", range(1, 1025), "from 1 to 1024"),
            ("stages", range(2, 33), "from 2 to 32"),
            ("tile_m", range(16, 257, 16), "a multiple of 16, up to 256"),
            ("tile_n", range(8, 257, 8), "a multiple of 8, up to 256"),
        ]:
            value = getattr(self, name)
            if value is None:
                continue
            if isinstance(value, bool) or not isinstance(value, numbers.Integral):
                raise TypeError(f"GemmConfig's {name} is {value!r}, but must be an integer.")
            if value not in allowed:
                raise ValueError(f"GemmConfig's {name} is {value}, but must be {rule}.")
            object.__setattr__(self, name, int(value))
        if self.split_last_wave and self.split_in_cluster:
            raise ValueError("GemmConfig takes only one of split_last_wave and split_in_cluster.")
        if not families_for(self):
            raise ValueError(FAMILIES[str(self.kernel)].refusal)


class InheritedConfig(GemmConfig):
    """The config of a backward product. If it cannot run there, the heuristic's choice does."""


def inherited(config: GemmConfig) -> GemmConfig:
    return config if config == GemmConfig() else InheritedConfig(**vars(config))


def config_of(tiling: Tiling) -> GemmConfig:
    """The config that asks for exactly this tiling."""
    return replace(
        GemmConfig(**vars(FAMILIES[tiling.kernel].shape_of(tiling))),
        split_k=tiling.split_k,
        swap_operands=tiling.swaps_operands or None,
        split_last_wave=tiling.splits_last_wave or None,
        split_in_cluster=tiling.splits_in_cluster or None,
    )

"""The main loops. To add one, write a `Family` and list it here."""

from jax_cutlass._kernels.families.hopper.family import Hopper
from jax_cutlass._kernels.families.interface import Family
from jax_cutlass._kernels.families.mixed import Mixed
from jax_cutlass._kernels.families.simt import Simt
from jax_cutlass._kernels.families.thin import Thin
from jax_cutlass._kernels.families.warp import Warp
from jax_cutlass._kernels.tiling import Request

FAMILIES: dict[str, Family] = {
    family.name: family for family in (Hopper(), Mixed(), Warp(), Simt(), Thin())
}


def families_for(request: Request) -> list[Family]:
    return [
        family
        for family in FAMILIES.values()
        if request.kernel in (None, family.name) and family.accepts(request)
    ]

"""Everything that one GEMM takes: padded inputs, workspace, and its launches in order."""

from dataclasses import dataclass, field

from jax_cutlass._kernels.device import Device
from jax_cutlass._kernels.launches import gemm_launch, partials_shape
from jax_cutlass._kernels.plan import Launch
from jax_cutlass._kernels.problem import Partials
from jax_cutlass._kernels.source import Outline
from jax_cutlass._kernels.work import Work


@dataclass
class Recipe:
    """Buffers are numbered as the problem has them, and the workspaces follow."""

    first_workspace: int
    # For an input whose lines the caller must pad: their length, and their padded length.
    paddings: dict[int, tuple[int, int]] = field(default_factory=dict)
    # For the buffer of each reduction's partial results.
    partials_shapes: dict[int, tuple[int, ...]] = field(default_factory=dict)
    workspace_bytes: list[int] = field(default_factory=list)
    launches: list[Launch] = field(default_factory=list)

    def allocate(self, size: int) -> int:
        """Adds a workspace of this many bytes, and returns its buffer."""
        self.workspace_bytes.append(size)
        return self.first_workspace + len(self.workspace_bytes) - 1

    def add_gemm(self, work: Work, outline: Outline, device: Device) -> None:
        self.launches.append(gemm_launch(work, outline, device))
        for result in work.problem.results:
            if isinstance(result, Partials):
                shape = partials_shape(work.problem, work.tiling, result)
                self.partials_shapes[result.buffer] = shape

"""What the kernels need to know of a GPU, and those facts for common ones."""

import functools
import json
from dataclasses import asdict, dataclass

from jax_cutlass._kernels.profiles import profile_for
from jax_cutlass._kernels.profiles.profile import Profile

TOO_OLD = "our kernels need sm_80 or later"


@dataclass(frozen=True)
class Device:
    name: str
    # The compute capability, as in sm_90.
    capability: int
    multiprocessors: int
    # The most that one block may have.
    shared_bytes: int
    l2_bytes: int
    memory_bytes_per_second: float
    # None takes the profile of the card that `name` names.
    fitted: Profile | None = None
    # Pairs of a cluster's size and how many run at once, as a driver reported them.
    cluster_counts: tuple[tuple[int, int], ...] = ()

    def __hash__(self) -> int:
        """Many caches have a device in their keys, and a process has few devices."""
        return hash((self.name, self.fitted))

    @classmethod
    def from_json(cls, text: str | bytes) -> "Device":
        fields = json.loads(text)
        cluster_counts = tuple(map(tuple, fields.pop("cluster_counts", ())))
        return cls(**fields, cluster_counts=cluster_counts)

    def to_json(self) -> str:
        """Returns the card's facts on one line. A fitted profile has a file of its own."""
        return json.dumps({name: value for name, value in asdict(self).items() if name != "fitted"})

    @functools.cached_property
    def profile(self) -> Profile:
        return self.fitted or profile_for(self.name)

    @property
    def memory_bytes_per_cycle(self) -> float:
        """What a kernel reaches, over all multiprocessors."""
        reached = self.profile.memory.efficiency * self.memory_bytes_per_second
        return reached / self.profile.rates.clock

    def resident_clusters(self, size: int) -> int:
        """How many clusters of `size` blocks run at once, if each block fills a multiprocessor."""
        if count := dict(self.cluster_counts).get(size):
            return max(1, min(count, self.multiprocessors // size))
        rates = self.profile.rates
        share = {1: 1, 2: 1, 3: rates.triple_cluster_share}.get(size, rates.large_cluster_share)
        return max(1, int(self.multiprocessors * share) // size)

    @property
    def float64_products_per_cycle(self) -> float:
        """On one multiprocessor's tensor cores, which only data-center cards have many of."""
        return 128.0 if self.capability in (80, 90) else 16.0

    @property
    def has_kernels(self) -> bool:
        """Whether our kernels run on it. On an older GPU, XLA's own operations do."""
        return self.capability >= 80

    @property
    def has_wgmma(self) -> bool:
        return self.capability == 90

    @property
    def has_tcgen05(self) -> bool:
        return 100 <= self.capability < 120

    @property
    def has_fp8(self) -> bool:
        """Whether `mma.sync` multiplies fp8. On sm_100 to sm_110 the assembler emulates it."""
        return self.capability >= 89 and not self.has_tcgen05

    @property
    def architecture(self) -> str:
        return f"sm_{self.capability}{'a' if self.has_wgmma else ''}"


H100 = Device("H100", 90, 132, 232448, 50 << 20, 3.35e12)

KNOWN_DEVICES = {
    f"sm_{device.capability}": device
    for device in [
        Device("V100", 70, 80, 98304, 6 << 20, 0.9e12),
        Device("T4", 75, 40, 65536, 4 << 20, 0.32e12),
        Device("A100", 80, 108, 166912, 40 << 20, 2.0e12),
        Device("A10", 86, 72, 101376, 6 << 20, 0.6e12),
        Device("Jetson AGX Orin", 87, 16, 166912, 4 << 20, 0.2e12),
        Device("L40S", 89, 142, 101376, 96 << 20, 0.86e12),
        H100,
        Device("B200", 100, 148, 232448, 126 << 20, 8.0e12),
        Device("B300", 103, 148, 232448, 126 << 20, 8.0e12),
        Device("Jetson Thor", 110, 20, 232448, 32 << 20, 0.27e12),
        Device("RTX 5090", 120, 170, 101376, 96 << 20, 1.79e12),
        Device("GB10", 121, 48, 101376, 24 << 20, 0.27e12),
    ]
}

"""Each card's rates and fitted constants, as one JSON file beside this module.

The commands in benchmarks/cost_model/ make such a file. A card without one takes the H100's.
"""

import functools
from importlib import resources

from jax_cutlass._kernels.profiles.profile import Profile

_DEFAULT_CARD = "H100"


def profile_for(device_name: str) -> Profile:
    """The profile whose card is named in, say, "NVIDIA H100 80GB HBM3"."""
    profiles = _profiles()
    cards = (card for card in profiles if card in device_name)
    return profiles[max(cards, key=len, default=_DEFAULT_CARD)]


@functools.cache
def _profiles() -> dict[str, Profile]:
    files = (file for file in resources.files(__name__).iterdir() if file.name.endswith(".json"))
    profiles = (Profile.from_json(file.read_bytes()) for file in files)
    return {profile.card: profile for profile in profiles}

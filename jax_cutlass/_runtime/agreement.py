"""Makes every process of a `jax.distributed` run lower the same module.

XLA divides the tuning of a module among the processes, and each waits for the others' results under
the module's fingerprint. So whatever a host finds for itself, and puts in a module, must be the
same everywhere. The first process to need such a fact gives its own to the run. Nobody waits, so a
process may lower programs that the others never do.
"""

from collections.abc import Callable
from hashlib import sha256

from jax_cutlass._base.compat.distributed import SharedStore, shared_store

_settled: dict[tuple[SharedStore, str], bytes] = {}


def is_one_of_several() -> bool:
    return shared_store() is not None


def is_settled(name: str) -> bool:
    """Whether some process of the run has already given this fact."""
    store = shared_store()
    return store is not None and store.get(_key(name)) is not None


def agreed(name: str, find_own: Callable[[], bytes]) -> bytes:
    """The run's value for a name, which never changes. A process that is alone gets its own."""
    store = shared_store()
    if store is None:
        return find_own()
    if (store, name) not in _settled:
        _settled[store, name] = _settle(store, name, find_own())
    return _settled[store, name]


def _key(name: str) -> str:
    return f"jax_cutlass/digests/{sha256(name.encode()).hexdigest()}"


def _settle(store: SharedStore, name: str, own: bytes) -> bytes:
    """A process that comes later and has the same value, as most do, receives only a digest."""
    own_digest = sha256(own).hexdigest()
    if (digest := store.get(_key(name))) is None:
        # The value goes first, so that it is there for whoever finds its digest.
        store.offer(f"jax_cutlass/values/{own_digest}", own)
        store.offer(_key(name), own_digest.encode())
        digest = store.get(_key(name))
    assert digest is not None
    value = (
        own if digest.decode() == own_digest else store.get(f"jax_cutlass/values/{digest.decode()}")
    )
    assert value is not None
    return value

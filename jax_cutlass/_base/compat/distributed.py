"""The key-value store that the processes of a `jax.distributed` run share."""

import sys
from dataclasses import dataclass
from typing import Any

import jax


@dataclass(frozen=True)
class SharedStore:
    """No method waits for another process."""

    client: Any

    def get(self, key: str) -> bytes | None:
        try:
            return self.client.key_value_try_get_bytes(key)
        except jax.errors.JaxRuntimeError as error:
            if "NOT_FOUND" not in str(error):
                raise
            return None

    def offer(self, key: str, value: bytes) -> None:
        """Sets a key, unless some process already has."""
        try:
            self.client.key_value_set_bytes(key, value)
        except jax.errors.JaxRuntimeError as error:
            if "ALREADY_EXISTS" not in str(error):
                raise


def shared_store() -> SharedStore | None:
    """None if this process is alone."""
    state = sys.modules["jax._src.distributed"].global_state
    return SharedStore(state.client) if state.client and state.num_processes > 1 else None

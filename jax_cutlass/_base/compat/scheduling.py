"""What XLA's latency-hiding scheduler knows of a custom call."""

from contextlib import AbstractContextManager, nullcontext

from jax.experimental.xla_metadata import set_xla_metadata


def lasting(seconds: float | None) -> AbstractContextManager[None]:
    """Says how long the calls within it take, so that XLA hides collectives behind them.

    XLA otherwise takes a call to be almost instant, and gathers many layers' weights ahead of it.
    """
    if seconds is None:
        return nullcontext()
    metadata: AbstractContextManager[None] = set_xla_metadata(latency_metadata=round(1e9 * seconds))
    return metadata

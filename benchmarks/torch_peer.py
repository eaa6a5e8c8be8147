"""Lets the timer call one of PyTorch's kernels as it does a JAX program."""

from collections.abc import Callable
from typing import Any

import jax


class InTorch:
    """A call on the same data, which waits as a JAX array does.

    `prepare` gets the module `torch` and the arguments, and returns the call. It runs once for each
    set of arguments that the timer rotates among, before the timer starts.
    """

    def __init__(self, prepare: Callable[..., Callable[[], Any]], _flags: Any, *_: Any) -> None:
        import torch

        self._prepare = lambda *arguments: prepare(torch, *arguments)
        # The arguments are kept, so that their identities stay their own.
        self._calls: dict[tuple[int, ...], tuple[Any, Callable[[], Any]]] = {}
        self.block_until_ready = torch.cuda.synchronize

    def __call__(self, *arguments: Any) -> "InTorch":
        identities = tuple(map(id, jax.tree.leaves(arguments)))
        if identities not in self._calls:
            self._calls[identities] = arguments, self._prepare(*arguments)
        self._calls[identities][1]()
        return self

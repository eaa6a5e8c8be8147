"""Fuses a loss in both orders with `grad`, and reads which statistics its kernels compute."""

import functools

import jax

from jax_cutlass import explain, fuse

take_all = functools.partial(fuse, take=lambda gemm: True)
ORDERS = {
    "fuse of grad": lambda f: take_all(jax.value_and_grad(f)),
    "grad of fuse": lambda f: jax.value_and_grad(take_all(f)),
}


def statistics_of(function, *arguments):
    operations = {name for gemm in explain(function, *arguments) for name in gemm.operations}
    return operations & {"reduce_sum_exp", "exp_difference", "reduce_argmax", "reduce_argmin"}

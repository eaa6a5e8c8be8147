from jax.interpreters import mlir


def lower_sharded(local, context, values, spec):
    return mlir.lower_fun(local)(context, *values, spec=spec)

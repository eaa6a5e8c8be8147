"""The epilogue compiler: traces JAX code to a scalar program, then differentiates and prints it."""

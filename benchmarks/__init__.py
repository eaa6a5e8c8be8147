"""Times jax_cutlass against XLA. Run `python -m benchmarks --help`."""

"""Reads a jaxpr, and finds the kernels that could run parts of it. It changes nothing."""

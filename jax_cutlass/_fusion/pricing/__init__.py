"""Estimates our time and XLA's, and so chooses among the kernels that could run."""

"""Finds and describes the products in any program, for `explain`, `autotune` and `take`."""

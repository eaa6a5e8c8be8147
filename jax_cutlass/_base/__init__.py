"""What every other layer uses: dtypes, labels, jaxprs, and what depends on JAX's version."""

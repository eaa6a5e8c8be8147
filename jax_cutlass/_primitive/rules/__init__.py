"""How the primitive behaves under each of JAX's transformations."""

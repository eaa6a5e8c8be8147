"""How a call becomes one device's problem, and then a custom call to our kernels."""

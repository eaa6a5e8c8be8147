"""The package's version, which also goes into the keys of JAX's compilation cache."""

VERSION = "0.1.0"

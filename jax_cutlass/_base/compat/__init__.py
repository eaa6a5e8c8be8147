"""Every use of JAX that is undocumented, or that differs between the supported versions.

When a new JAX breaks the package, look here first.
"""

"""Rewrites a jaxpr's dots, and the work that follows them, to the primitive."""

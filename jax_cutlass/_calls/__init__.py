"""Turns a call of a function into a jaxpr, and runs another jaxpr in its place."""

"""Reads published checkpoints: their files, and a reader for each method of quantisation."""

"""Epilogues that end in a second product: their passes, their softmax and their masks."""

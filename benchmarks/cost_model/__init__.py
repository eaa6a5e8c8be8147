"""Measures a card, and fits the constants of its profile to those measurements."""

"""From a problem to a launch plan, as plain data and pure functions."""

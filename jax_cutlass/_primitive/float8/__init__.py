"""Products whose factors are quantised to float8 on every call."""

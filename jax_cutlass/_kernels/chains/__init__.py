"""The kernel for chained products: its problem, its tilings and its launch."""

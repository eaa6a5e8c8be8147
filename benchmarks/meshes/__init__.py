"""Compiles whole training steps for eight H100s, with and without `fuse`. It needs no GPU."""

"""The rewrites, one idea each. `pipeline.py` lists them in order."""

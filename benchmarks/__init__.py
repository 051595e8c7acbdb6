"""The measurements behind bench.py, one file for each. Training needs none of this."""

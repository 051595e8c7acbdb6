"""The settings, and a small config file for each run."""

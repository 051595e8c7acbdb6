"""The settings and their loader, the memory plan, and one small file for each run."""

"""Turns a user's files into token files (prepare.py), and token files into batches (loader.py)."""

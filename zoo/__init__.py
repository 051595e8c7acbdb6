"""The architectures beside model.py's dense GPT: a file for each hand-written family, and a bridge for all others."""

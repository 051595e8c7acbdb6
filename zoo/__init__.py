"""The architectures beside model.py's dense GPT: a file for each family, and the few pieces that they share."""

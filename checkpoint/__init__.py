"""How tensors lie in files, below checkpoint.py."""

"""What the templates are built from, below model.py: the parts that are about kernels and not about the model."""

"""Runs any decoder that transformers has, with its own layers as the templates."""

"""Finds and decodes image files. Imports no JAX."""

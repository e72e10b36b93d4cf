"""Reads labelled images in any layout into a listing or a prepared store. Imports no JAX."""

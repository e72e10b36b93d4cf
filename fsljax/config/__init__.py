"""Configs: their fields, the papers' recipes, and reading and checking them."""

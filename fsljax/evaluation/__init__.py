"""Embed a split once, then score episodes in bounded chunks."""

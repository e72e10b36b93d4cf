"""Converts a JAX function with static shapes to an ONNX graph.

jax2onnx 0.20 does not serve: it has no rule for `lax.platform_dependent`, which our convolutions use, and it requires
an older Orbax than fsljax does.
"""

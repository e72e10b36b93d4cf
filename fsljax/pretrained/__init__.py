"""Weights from other projects: hub models and PyTorch checkpoints."""

"""Inference with a trained network: feature extraction and classifier selection."""

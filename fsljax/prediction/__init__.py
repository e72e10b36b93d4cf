"""Fits a classifier to a user's support images, calibrates it, and predicts the labels of query images."""

"""A local web page for inspecting and correcting the predicted labels of images."""

"""Observe and restore tensors, attributes and Python variables. Nothing here knows of plans or communicates."""

"""Weights on disk. Each rank reads and writes only its own part."""

"""Nested Python values with tensors in them: walking them, and packing them for another process."""

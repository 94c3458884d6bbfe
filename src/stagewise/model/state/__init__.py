"""A model's tensors and modes, and copies of a model without its weights."""

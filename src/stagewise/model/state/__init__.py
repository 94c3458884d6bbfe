"""A model's tensors and its train or eval modes, and copies of a model without its weights."""

"""What `stagewise train` does with a model and its data."""

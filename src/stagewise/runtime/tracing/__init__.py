"""Watch the torch functions that a forward calls, and record which tensors they make from which."""

"""Watch the torch functions that a forward calls, and record which tensors each computes from which."""

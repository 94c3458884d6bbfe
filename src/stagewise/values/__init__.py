"""Walk nested Python values that hold tensors, watch them for changes, and pack them for another process."""

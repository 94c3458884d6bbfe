"""Autograd across a cut, and backward split into input and weight gradients. Nothing here communicates."""

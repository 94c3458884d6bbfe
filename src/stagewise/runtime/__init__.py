"""What one rank does: the instruction loop, its stages, and the calls built on them."""

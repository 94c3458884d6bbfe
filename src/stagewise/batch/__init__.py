"""A call's arguments, the ways in which they may be cut into microbatches, and the cutting itself."""

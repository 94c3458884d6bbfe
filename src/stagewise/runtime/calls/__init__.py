"""The calls that a worker serves, from taking a batch to returning a result."""

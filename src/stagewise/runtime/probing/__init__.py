"""Find out how a batch can be cut, and how its loss is put together, by running a few of its rows."""

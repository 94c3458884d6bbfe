"""The Ray launch, whose workers are Ray actors. Ray itself is imported only when it is needed."""

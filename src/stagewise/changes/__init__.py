"""Find what has been changed in a model or its loss between calls, so that the workers' copies can follow."""

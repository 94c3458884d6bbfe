"""Save and load checkpoints in DeepSpeed's layout."""

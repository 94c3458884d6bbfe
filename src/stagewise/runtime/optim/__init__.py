"""The optimizer, its scheduler and the loss scale. Nothing here communicates."""

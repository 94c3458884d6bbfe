"""Save and load a rank's weights and training state. Nothing else in the runtime touches the user's files."""

"""Front ends, which turn a model into units and run a stage of them, and what a running model can call."""

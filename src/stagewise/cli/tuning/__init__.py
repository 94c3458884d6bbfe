"""The training run of `stagewise train`: its recipe, its output folder, its optimizer and its progress display."""

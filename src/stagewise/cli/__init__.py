"""Programs for the terminal. They use the public API only."""

"""The executor, which runs a rank's program, and the stages whose actions it calls."""

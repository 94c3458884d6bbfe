"""The cost model, which predicts a plan's time and memory."""

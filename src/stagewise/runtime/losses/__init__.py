"""Make the microbatches' losses add up to the whole batch's loss, in the way that the probe has chosen.

Each pass has an `objective.Objective`. `sums` handles a loss that is a function of sums over rows, and `joining`
handles a loss that mixes rows.
"""

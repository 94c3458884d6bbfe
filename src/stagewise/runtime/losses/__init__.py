"""Make the microbatches' losses add up to the whole batch's."""

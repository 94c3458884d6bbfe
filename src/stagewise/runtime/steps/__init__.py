"""Run one step on all ranks: the pass over the microbatches, the reduction of gradients and the update."""

"""What ranks do together besides passing microbatches on: agreeing, moving weights, summing ties, clipping."""

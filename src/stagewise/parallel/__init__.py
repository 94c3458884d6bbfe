"""What workers do together besides passing microbatches on: agreeing, moving weights, ties, replicas, slices."""

"""`Pipeline.fit`: the training loop, for users who do not want to write one.

A `run.Run` is one call of `fit`. It asks `resuming` where to begin, puts a `cursor.Cursor` at that place in the
`data.Data`, and runs the `loop.Loop`. `divergence` keeps it from saving weights that have become NaN. Under torchrun,
`callers.Callers` makes all processes decide alike.
"""

"""The front end for a module with its own `forward`. docs/architecture.md explains its journalled replay.

`front.py` is the entry. `units.py` chooses the blocks, and `blocks.py` intercepts their calls. `run.py` runs one
forward, and passes each call to `recording.py` or to `replay.py`. `watching.py` finds what a unit writes to its
arguments and attributes. `journal.py` encodes what is recorded, `ledger.py` numbers the tensors in it, and
`stand_in.py` has what a later stage gets in place of those tensors. `weight_writes.py` refuses outer code that writes
to a parameter, and `step.py` runs the step function of `Pipeline.run`.
"""

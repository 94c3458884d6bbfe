"""The front end for a module with its own `forward`. docs/architecture.md explains its journalled replay.

`front.py` is the entry, and `run.py` records and replays one forward. `units.py` chooses the blocks, and `blocks.py`
intercepts their calls. `journal.py` encodes what is recorded, `ledger.py` numbers the tensors in it, and `stand_in.py`
has what a later stage gets in place of those tensors.
"""

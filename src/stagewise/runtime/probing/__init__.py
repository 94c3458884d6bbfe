"""Find out how a batch can be cut, and how its loss is put together, by running a few of its rows.

`probe` makes the decision. `rows` runs rows apart and together, by means of `forwards`, and `comparison` compares their
traces. `analysis` then tries to read the loss as a function of sums, and `join_trial` to run it on joined results.
"""

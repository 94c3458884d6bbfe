"""Find out how a batch can be cut, and how its loss is put together, by running a few of its rows.

`probe` makes the decision. `experiment` runs rows apart and together, by means of `forwards`, and `comparison` compares
their traces. `analysis` then tries to read the loss as a function of sums, with the help of `escapes` and `formulas`.
Failing that, `join_trial` tries to run the loss on joined results.
"""

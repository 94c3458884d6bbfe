"""`cuda_graphs=True`: capture a stage's actions as CUDA graphs, and replay those in place of its Python code.

`cache` decides when to capture, and `replay` when to replay. `capture` makes a `slot`, which holds the graphs for one
microbatch, with the help of `recorder` and `draws`. `audit` and `state` find what a replay would get wrong.
"""

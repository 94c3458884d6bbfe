"""`cuda_graphs=True`: capture a stage's actions, and replay them in place of its Python code."""

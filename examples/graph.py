"""A graph whose two branches run side by side, on ranks chosen by hand."""

import torch
import torch.nn.functional as F
from torch import nn

import stagewise as sw

graph = sw.Graph()
hidden = graph.add(nn.Linear(8, 16), graph.input(), name="trunk", rank=0)
left, right = graph.add(torch.chunk, hidden, 2, dim=1, name="split", outputs=2)
left = graph.add(nn.Linear(8, 4), left, name="left", rank=1)
right = graph.add(nn.Linear(8, 4), right, name="right", rank=2)
graph.add(torch.cat, [left, right], dim=1, name="join", rank=0)

x = torch.randn(64, 8)
with sw.Pipeline(graph, loss_fn=F.mse_loss, optimizer=lambda p: torch.optim.Adam(p, lr=0.02)) as pipe:
    print(pipe.verify(x, target=x))
    print(pipe.plan)
    for _ in range(10):
        print(f"loss {pipe.train_step(x, target=x).loss:.3f}")

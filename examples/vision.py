"""Train a residual network, written as an ordinary module, to tell horizontal stripes from vertical ones."""

import torch
import torch.nn.functional as F
from torch import nn

import stagewise as sw


class Network(nn.Module):
    def __init__(self, width=16):
        super().__init__()
        self.stem = nn.Conv2d(1, width, 3, padding=1)
        self.blocks = nn.ModuleList(
            nn.Sequential(nn.Conv2d(width, width, 3, padding=1), nn.BatchNorm2d(width), nn.ReLU()) for _ in range(4)
        )
        self.head = nn.Linear(width, 2)

    def forward(self, images):
        x = self.stem(images)
        for block in self.blocks:
            x = x + block(x)
        return self.head(x.mean((2, 3)))


def stripes(count):
    images, labels = torch.randn(count, 1, 1, 12).expand(-1, -1, 12, -1), torch.randint(2, (count,))
    return torch.where(labels.bool().view(-1, 1, 1, 1), images, images.mT), labels


torch.manual_seed(0)
with sw.Pipeline(
    Network(),
    microbatches=8,  # batch norm sees one microbatch at a time
    batch_norm="deferred",
    loss_fn=F.cross_entropy,
    optimizer=lambda p: torch.optim.Adam(p, lr=3e-3),
) as pipe:
    for _ in range(30):
        images, labels = stripes(64)
        print(f"loss {pipe.train_step(images, target=labels).loss:.3f}")
    images, labels = stripes(200)
    print(pipe.plan)
    print(f"accuracy {(pipe(images).argmax(1) == labels).float().mean():.0%}")

"""Steps per second, and loss against time, for the asynchronous schedules beside the best synchronous one.

Run it under torchrun, on 2 processes. The model and text are the demo's. The contenders take turns, ten steps at a
time, and each has the same seconds in all. A step is the same batch size for all.
"""

import argparse
import functools
import math
import statistics
import time
from pathlib import Path

import torch
import torch.distributed as dist
from workloads import join

import stagewise as sw
from stagewise.cli.demo import LENGTH, ROWS, WIDTH
from stagewise.cli.gpt import batches, gpt, next_character_loss

MICROBATCHES, TURN = 6, 10


def adamw(rate):
    return functools.partial(torch.optim.AdamW, lr=rate, fused=True)


def sgd(rate):
    return functools.partial(torch.optim.SGD, lr=rate, momentum=0.9, fused=True)


# Those that update for each microbatch get the batch's rate over the root of their number, or for SGD over the number.
OFTEN = adamw(2e-3 / math.sqrt(MICROBATCHES))
CONTENDERS = {
    "auto": ("auto", adamw(2e-3), "#444c56"),
    "pipedream": ("pipedream", OFTEN, "#1f7ae0"),
    "pipedream_2bw": ("pipedream_2bw", adamw(2e-3), "#2da44e"),
    "ampnet": ("ampnet", OFTEN, "#e08a1f"),
    "xpipe": ("xpipe", OFTEN, "#a457d6"),
    "auto, SGD": ("auto", sgd(0.12), "#9aa2ab"),
    "spectrain, SGD": ("spectrain", sgd(0.12 / MICROBATCHES), "#d1383d"),
}


class Contender:
    def __init__(self, schedule, optimizer):
        torch.manual_seed(0)
        self.data = batches(ROWS * MICROBATCHES, LENGTH)
        options = {"microbatches": MICROBATCHES, "loss_fn": next_character_loss, "example": next(self.data)}
        self.pipe = sw.Pipeline(gpt(8, WIDTH, LENGTH), schedule=schedule, optimizer=optimizer, **options)
        self.seconds, self.curve = 0.0, []

    def take_turn(self):
        start = time.perf_counter()
        losses = [self.pipe.train_step(x, target=y).loss for _, (x, y) in zip(range(TURN), self.data, strict=False)]
        dist.broadcast(elapsed := torch.tensor(time.perf_counter() - start), 0)
        self.seconds += elapsed.item()
        self.curve.append((self.seconds, statistics.mean(losses)))

    def loss_at(self, seconds):
        (t0, before), (t1, after) = self.curve[-2:]
        return before + (after - before) * (seconds - t0) / (t1 - t0)


def chart(contenders, seconds):
    losses = [loss for own in contenders.values() for _, loss in own.curve[1:]]
    low, high = math.floor(10 * min(losses)) / 10, math.ceil(10 * max(losses)) / 10

    def place(at, loss):
        return 45 + 430 * at / seconds, 30 + 250 * (high - loss) / (high - low)

    shapes = ['<text x="45" y="16">Training loss against seconds, on 2 CPU ranks</text>']
    for loss in (low + 0.2 * i for i in range(int((high - low) / 0.2) + 1)):
        _, y = place(0, loss)
        shapes.append(f'<path d="M45 {y:.0f}h430" stroke="#8884"/><text x="16" y="{y + 4:.0f}">{loss:.1f}</text>')
    shapes += [f'<text x="{place(at, low)[0] - 6:.0f}" y="298">{at}</text>' for at in range(0, int(seconds) + 1, 5)]
    for row, (name, own) in enumerate(contenders.items()):
        curve = [*own.curve[1:-1], (seconds, own.loss_at(seconds))]
        points, colour = " ".join("{:.0f},{:.0f}".format(*place(*point)) for point in curve), CONTENDERS[name][2]
        shapes.append(f'<polyline points="{points}" fill="none" stroke="{colour}" stroke-width="2"/>')
        pace = TURN * len(own.curve) / own.seconds
        shapes.append(f'<text x="490" y="{50 + 22 * row}" fill="{colour}">{name}: {pace:.1f} steps/s</text>')
    head = '<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 700 305" width="700" fill="#7d858e" '
    return "\n".join([head + 'font-family="sans-serif" font-size="13">', *shapes, "</svg>\n"])


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--seconds", type=float, default=25)
parser.add_argument("--chart", type=Path, help="where to write the SVG")
arguments, rank = parser.parse_args(), join()
contenders = {name: Contender(schedule, optimizer) for name, (schedule, optimizer, _) in CONTENDERS.items()}
while (behind := min(contenders.values(), key=lambda own: own.seconds)).seconds < arguments.seconds:
    behind.take_turn()
for name, own in contenders.items():
    own.pipe.close()
    if rank == 0:
        print(
            f"{name:16} {TURN * len(own.curve) / own.seconds:5.2f} steps/s, loss {own.loss_at(arguments.seconds):.3f}"
        )
if rank == 0 and arguments.chart:
    arguments.chart.write_text(chart(contenders, arguments.seconds))

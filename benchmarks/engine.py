"""The engine's own cost for each action, and how a step's time grows with the microbatches, layers and stages.

The layers are so small that nearly all time is overhead: torch's, which a plain loop has too, and the engine's.
"""

import statistics
import time

import torch
import torch.nn.functional as F
from torch import nn

import stagewise as sw

ROUNDS = 31


class Blocks(nn.Module):
    """An ordinary module, whose later stages replay the earlier ones."""

    def __init__(self, layers):
        super().__init__()
        self.layers = nn.ModuleList(layers)

    def forward(self, x):
        for layer in self.layers:
            x = layer(x)
        return x


def linears(count):
    return [nn.Linear(4, 4) for _ in range(count)]


def pipelined(model, microbatches, **options):
    options = {"ranks": 2, "microbatches": microbatches, "schedule": "1f1b", "split": "uniform"} | options
    pipe, x = sw.Pipeline(model, loss_fn=F.mse_loss, **options), torch.ones(microbatches, 4)
    return lambda: pipe.forward_backward(x, target=x)


def last_stage_alone(microbatches):
    """What the busier rank would do if its inputs came for nothing."""
    layer, x = nn.Linear(4, 4), torch.ones(1, 4)
    return lambda: [F.mse_loss(layer(x.detach().requires_grad_()), x).backward() for _ in range(microbatches)]


def seconds(**steps):
    """Each step's median, as they take turns."""
    times = {name: [] for name in steps}
    for _ in range(ROUNDS):
        for name, step in steps.items():
            start = time.perf_counter()
            step()
            times[name].append(time.perf_counter() - start)
            time.sleep(0.03)  # or the workers that have just finished would still be spinning
    return {name: statistics.median(own) for name, own in times.items()}


def cost_of_an_action(kind, make):
    found = seconds(
        plain=last_stage_alone(360), few=pipelined(make(linears(2)), 40), many=pipelined(make(linears(2)), 400)
    )
    ours, plain = (found["many"] - found["few"]) / 720, found["plain"] / 720
    print(f"{kind}: an action with its transfers takes {1e6 * ours:.0f} µs, of which torch {1e6 * plain:.0f} µs")
    print(f"  the engine's own cost: {1e6 * (ours - plain):.0f} µs an action")
    print(f"  ten times the microbatches: {found['many'] / found['few']:.1f} times as long")


def cost_of_a_replay():
    """Compare the last stage of a model, with one layer, after 8 layers and after 128."""
    forwards = {}
    for earlier in (8, 128):
        options = {"microbatches": 16, "schedule": "gpipe", "split": [earlier, 1], "loss_fn": F.mse_loss}
        with sw.Pipeline(Blocks(linears(earlier + 1)), ranks=2, **options) as pipe:
            steps = [pipe.profile(torch.ones(16, 4), target=torch.ones(16, 4)).measured for _ in range(5)]
        spans = [span for step in steps for span in step.spans[1] if span.action and span.action.kind == "F"]
        forwards[earlier] = statistics.median(span.end - span.start for span in spans)
    print(f"replaying a block of an earlier stage: {1e6 * (forwards[128] - forwards[8]) / 120:.1f} µs")


torch.set_num_threads(1)
cost_of_an_action("a list", list)
cost_of_an_action("a module", Blocks)
cost_of_a_replay()
found = seconds(shallow=pipelined(linears(20), 40), deep=pipelined(linears(200), 40))
print(f"ten times the layers: {found['deep'] / found['shallow']:.1f} times as long")

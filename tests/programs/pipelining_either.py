"""Train on PyTorch's pipelining or on its adapter, in two processes, and save the results.

usage: pipelining_either.py LIBRARY FOLDER
"""

import importlib
import sys

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

library = importlib.import_module(sys.argv[1])
torch.set_default_dtype(torch.float64)
dist.init_process_group("gloo")
rank, device = dist.get_rank(), torch.device("cpu")
PLACES = {
    "GPipe": [rank],
    "1F1B": [rank],
    "Interleaved1F1B": [rank, rank + 2, rank + 4],
    "LoopedBFS": [rank, rank + 2],
    "InterleavedZeroBubble": [rank, rank + 2],
    "ZBVZeroBubble": [rank, 3 - rank],
    "DualPipeV": [rank, 3 - rank],
}


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.up, self.down = nn.BatchNorm1d(6), nn.Linear(6, 9, bias=False), nn.Linear(9, 6)

    def forward(self, x):
        # The original cannot send a model input on to the next stage, nor a tensor that a weight's gradient needs.
        x = self.norm(x)
        return x + self.down(self.up(2 * x).tanh())


def train(name, local_stages, traced, scale_grads):
    torch.manual_seed(0)
    count = 2 * len(local_stages)
    model = nn.Sequential(*(Block() for _ in range(count)))
    record = {}
    if traced:  # The cuts lie inside the blocks, so that two values cross each cut.
        points = {f"{index}.up": library.SplitPoint.END for index in range(count - 1)}
        pipe = library.pipeline(model, (torch.randn(4, 6),), split_spec=points)
        record["partition"] = [sorted(part.state_dict()) for part in pipe.split_gm.children()]
        stages = [pipe.build_stage(index, device) for index in local_stages]
    else:  # Without examples, the original would run the module once more, and so change batch norm's statistics.
        example = torch.randn(4, 6, requires_grad=True)
        stages = [
            library.PipelineStage(
                model[i], i, count, device, example if i else example.detach(), example, example, example
            )
            for i in local_stages
        ]
    kind = getattr(library, f"Schedule{name}")
    schedule = kind(stages if len(local_stages) > 1 else stages[0], 4, loss_fn=F.mse_loss, scale_grads=scale_grads)
    modules = nn.ModuleList(stage.submod for stage in stages)
    optimizer = torch.optim.SGD(modules.parameters(), lr=0.02, momentum=0.9)
    last = schedule.step if "V" in name else schedule.eval  # The original cannot evaluate under a V schedule.
    for number, call in enumerate([schedule.step] * 4 + [last]):
        (x, y), losses = torch.randn(2, 16, 6), []
        optimizer.zero_grad()
        args = [x] if 0 in local_stages else []
        output = call(*args, target=y if count - 1 in local_stages else None, losses=losses)
        gradients = {name: parameter.grad for name, parameter in modules.named_parameters()}
        record[number] = {"output": output, "losses": losses, "gradients": gradients}
        optimizer.step()
    return record | {"state": modules.state_dict()}


results = {
    f"{name}, {traced=}": train(name, local_stages, traced, scale_grads=traced == (name != "1F1B"))
    for name, local_stages in PLACES.items()
    for traced in (False, True)
    if not (traced and "V" in name)  # The original would send to its own rank, which gloo cannot do.
}
torch.save(results, f"{sys.argv[2]}/{sys.argv[1]}-{rank}.pt")
dist.barrier()
dist.destroy_process_group()

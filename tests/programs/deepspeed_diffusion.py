"""A diffusion model's LoRA training on 4 processes, in the manner of diffusion-pipe.

It runs on the original DeepSpeed and on the adapter alike. Each process then checks against the plain model.
"""

import collections
import copy
import functools

import deepspeed
import deepspeed_model
import torch
import torch.utils.checkpoint
from deepspeed import comm as dist
from deepspeed.pipe import PipelineModule
from deepspeed.runtime.pipe.topology import ProcessTopology
from deepspeed.utils.logging import log_dist, logger
from torch import nn

WIDTH, MICROBATCHES, REPLICAS, STEPS = 8, 3, 2, 4


class Lora(nn.Module):
    def __init__(self, base):
        super().__init__()
        self.base = base
        self.down, self.up = nn.Linear(base.in_features, 2, bias=False), nn.Linear(2, base.out_features, bias=False)

    def forward(self, x):
        return self.base(x) + self.up(self.down(x))


class Stem(nn.Module):
    def __init__(self):
        super().__init__()
        self.patches, self.time = nn.Linear(3, WIDTH), nn.Linear(1, WIDTH)

    def forward(self, inputs):
        latents, time, lengths = inputs
        # The stem is frozen, and reentrant checkpointing needs inputs that require gradients.
        return self.patches(latents).requires_grad_(), self.time(time[:, None, None]).requires_grad_(), lengths


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.mix = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, WIDTH)

    def forward(self, inputs):
        hidden, time, lengths = inputs
        mask = torch.arange(hidden.shape[1]) < lengths[:, None]
        return hidden + self.mix(self.norm(hidden) * (1 + time)).tanh() * mask[..., None], time, lengths


class Head(nn.Linear):
    def forward(self, inputs):
        hidden, time, _ = inputs
        return super().forward(hidden + time)


class HandPartitioned(PipelineModule):
    def __init__(self, *args, cuts, **kwargs):
        self.cuts = cuts
        super().__init__(*args, **kwargs)

    def _partition_layers(self, method="uniform"):
        stage = self._topo.get_coord(self.global_rank).pipe
        self.parts = [0, *self.cuts, len(self._layer_specs)]
        logger.info("Stage %d of %d begins at layer %d.", stage, self._topo.get_dim("pipe"), self.parts[stage])
        self._set_bounds(start=self.parts[stage], stop=self.parts[stage + 1])


def loss_fn(output, labels):
    velocity, weights = labels
    return ((output - velocity).square() * weights[:, None, None]).mean()


def microbatches(replica, step):
    """Each step has images of another size, as with buckets of aspect ratios."""
    generator = torch.Generator().manual_seed(10 * step + replica)
    for _ in range(MICROBATCHES):
        clean, noise = torch.randn(2, 2, 4 + step % 2, 3, generator=generator)
        time, weights = torch.rand(2, 2, generator=generator)
        yield (clean.lerp(noise, time[:, None, None]), time, torch.tensor([3, 4])), (noise - clean, weights)


def make_optimizer(parameters):
    return torch.optim.AdamW(parameters, lr=0.05, weight_decay=0.1)


def warm_up(optimizer):
    return torch.optim.lr_scheduler.LinearLR(optimizer, 0.25, total_iters=3)


def counting_backend(graph, example_inputs):
    counts["graphs"] += 1
    return lambda *inputs: counts.update(["calls"]) or graph(*inputs)


deepspeed_model.start()
deepspeed.utils.set_log_level_from_string("info")
torch.manual_seed(0)
net = nn.Sequential(Stem(), Block(), Block(), Block(), Head(WIDTH, 3)).requires_grad_(False)
for block in net[1:4]:
    block.mix = Lora(block.mix)
plain, counts = copy.deepcopy(net), collections.Counter()

module = HandPartitioned(
    layers=list(net),
    cuts=[2],
    topology=ProcessTopology(axes=["data", "pipe"], dims=[REPLICAS, 2]),
    loss_fn=loss_fn,
    activation_checkpoint_interval=1,
    activation_checkpoint_func=functools.partial(torch.utils.checkpoint.checkpoint, use_reentrant=True),
    checkpointable_layers=["Block"],
    dynamic_shape=True,
)
module.compile(backend=counting_backend, dynamic=True)
config = {"train_micro_batch_size_per_gpu": 2, "gradient_accumulation_steps": MICROBATCHES, "gradient_clipping": 0}
engine, optimizer, _, _ = deepspeed.initialize(model=module, config=config)
replica = engine.grid.get_data_parallel_rank()
assert optimizer is None and (replica, engine.stage_id) == divmod(dist.get_rank(), 2)
lora = [parameter for parameter in module.parameters() if parameter.requires_grad]
engine._configure_optimizer(make_optimizer, lora)
engine.lr_scheduler = warm_up(engine.optimizer)
engine.communication_data_type = torch.float32

reference = make_optimizer([parameter for parameter in plain.parameters() if parameter.requires_grad])
schedule, graphs = warm_up(reference), []
for step in range(STEPS):
    engine.reset_activation_shape()
    loss = engine.train_batch(microbatches(replica, step))
    everyones = [batch for other in range(REPLICAS) for batch in microbatches(other, step)]
    expected = torch.stack([loss_fn(plain(inputs), labels) for inputs, labels in everyones]).mean()
    expected.backward()
    reference.step()
    reference.zero_grad()
    schedule.step()
    torch.testing.assert_close(loss, expected.detach())
    graphs.append(counts["graphs"])

twins = dict(zip(net.parameters(), plain.parameters(), strict=True))
torch.testing.assert_close(list(module.parameters()), [twins[parameter] for parameter in module.parameters()])
# Adam's step hides the size of a gradient, but its first moment shows it.
moments = [engine.optimizer.state[parameter]["exp_avg"] for parameter in lora]
torch.testing.assert_close(moments, [reference.state[twins[parameter]]["exp_avg"] for parameter in lora])
assert graphs[1] == graphs[-1] > 0 and counts["calls"] >= STEPS * MICROBATCHES * len(module.forward_funcs), counts
log_dist(f"{len(lora)} LoRA weights match after {engine.global_steps} steps", ranks=[-1])
dist.barrier()

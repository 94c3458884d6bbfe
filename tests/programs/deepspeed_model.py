"""A tiny language model with a tied embedding, for the programs that run on DeepSpeed and on the adapter alike."""

import itertools

import deepspeed
import torch
import torch.nn.functional as F
from deepspeed.pipe import LayerSpec, PipelineModule, TiedLayerSpec
from torch import nn

WORDS, WIDTH, ROWS, MICROBATCHES = 11, 6, 2, 3
SIZES = {"train_micro_batch_size_per_gpu": ROWS, "gradient_accumulation_steps": MICROBATCHES, "gradient_clipping": 0}
ADAM = {"optimizer": {"type": "Adam", "params": {"lr": 0.02, "weight_decay": 0.1, "torch_adam": True}}}
WARMUP = {"scheduler": {"type": "WarmupLR", "params": {"warmup_num_steps": 8}}}


def start():
    torch.set_num_threads(1)
    if hasattr(deepspeed.ops, "__compatible_ops__"):  # the original would compile this, which pipelines never use
        deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    deepspeed.init_distributed("gloo")


def scores(embedding, x):
    return F.linear(x, embedding.weight)


def loss(output, labels):
    return F.cross_entropy(output.flatten(0, 1).float(), labels.flatten())


def specs(middle=torch.tanh):
    return [
        TiedLayerSpec("words", nn.Embedding, WORDS, WIDTH),
        LayerSpec(nn.Linear, WIDTH, 9),
        middle,
        LayerSpec(nn.Linear, 9, WIDTH),
        LayerSpec(nn.LayerNorm, WIDTH),
        LayerSpec(nn.Linear, WIDTH, WIDTH),
        TiedLayerSpec("words", nn.Embedding, WORDS, WIDTH, forward_fn=scores),
    ]


def microbatches(replica, first_step=0):
    for count in itertools.count(first_step * MICROBATCHES):
        words = torch.randint(WORDS, (ROWS, 5), generator=torch.Generator().manual_seed(100 * count + replica))
        yield words[:, :-1], words[:, 1:]


def groups(module):
    parameters = list(module.parameters())
    matrices, others = [p for p in parameters if p.ndim > 1], [p for p in parameters if p.ndim < 2]
    return [{"params": matrices}, {"params": others, "weight_decay": 0.0}]


def engine(config, layers=None, **options):
    options = {"num_stages": 2, "loss_fn": loss, "seed_layers": True, "seed_fn": torch.manual_seed} | options
    module = PipelineModule(layers or specs(), **options)
    return deepspeed.initialize(model=module, model_parameters=groups(module), config=SIZES | config)[0]


def train(engine, steps):
    data = microbatches(engine.grid.get_data_parallel_rank(), engine.global_steps)
    return [engine.train_batch(data).item() for _ in range(steps)]

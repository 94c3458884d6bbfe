"""A GPT-2-medium training step on one GPU:    python benchmarks/gpu.py

Stagewise runs beside a plain loop, PyTorch's pipelining and a hand-made CUDA graph. All train transformers' unmodified
model, with dropout, bf16 autocast and fused AdamW. One GPU cannot show a pipeline's speed-up. It shows what the engine
costs when the host sets the pace, and how much of that `cuda_graphs=True` wins back.

Each contender is timed alone, and its row is printed at once. The exit status is 1 if the target is missed.
"""

import argparse
import contextlib
import copy
import functools
import gc
import statistics
import sys
import time

import torch
import torch.distributed as dist
import transformers
from torch import nn
from torch.distributed import pipelining

import stagewise as sw

TARGET = 1.15
"""The most that a step with `cuda_graphs=True` may take, as a multiple of the hand-made graph's."""
WARM_UP = 4

adamw = functools.partial(torch.optim.AdamW, lr=1e-5, fused=True)
autocast = functools.partial(torch.autocast, "cuda", torch.bfloat16)


@contextlib.contextmanager
def plain_loop(model, microbatches):
    optimizer = adamw(model.cuda().parameters())

    def step(ids):
        losses = []
        for part in ids.cuda().chunk(microbatches):
            with autocast():
                loss = model(input_ids=part, labels=part).loss / microbatches
            loss.backward()
            losses.append(loss.detach())
        optimizer.step()
        optimizer.zero_grad()
        return sum(losses).item()

    yield step


@contextlib.contextmanager
def hand_made_graph(model, microbatches, shape):
    """One graph has a microbatch's forward and backward, and adds to gradients that stay in place."""
    optimizer = adamw(model.cuda().parameters())
    static_ids = torch.zeros(shape, dtype=torch.long, device="cuda")

    def forward_backward():
        with autocast(cache_enabled=False):
            loss = model(input_ids=static_ids, labels=static_ids).loss / microbatches
        loss.backward()
        return loss.detach()

    graph, side = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        for _ in range(2):
            forward_backward()
    with torch.cuda.graph(graph, stream=side):
        static_loss = forward_backward()

    def step(ids):
        optimizer.zero_grad(set_to_none=False)
        losses = []
        for part in ids.cuda().chunk(microbatches):
            static_ids.copy_(part)
            graph.replay()
            losses.append(static_loss.clone())
        optimizer.step()
        return sum(losses).item()

    yield step


class Half(nn.Module):
    """The first or the second half of a GPT-2, cut by hand for PyTorch's pipelining."""

    def __init__(self, model, first):
        super().__init__()
        self.model, self.first = model, first

    def forward(self, x):
        body = self.model.transformer
        middle = len(body.h) // 2
        with autocast():
            if self.first:
                x = body.drop(body.wte(x) + body.wpe(torch.arange(x.shape[1], device=x.device)))
            for block in body.h[:middle] if self.first else body.h[middle:]:
                x = block(x)
            return x if self.first else self.model.lm_head(body.ln_f(x))


@contextlib.contextmanager
def torch_pipelining(model, microbatches):
    optimizer = adamw(model.cuda().parameters())
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    device = torch.device("cuda", 0)
    stages = [pipelining.PipelineStage(Half(model, index == 0), index, 2, device) for index in range(2)]
    loss_fn = functools.partial(model.loss_function, vocab_size=model.config.vocab_size)
    for stage in stages:  # torch 2.11 would greet the stage's neighbour, which is this rank itself
        stage._get_init_p2p_neighbors_ops = list
    schedule = pipelining.ScheduleInterleaved1F1B(stages, microbatches, loss_fn, scale_grads=False)

    def step(ids):
        losses, ids = [], ids.cuda()
        schedule.step(ids, target=ids, losses=losses, return_outputs=False)
        optimizer.step()
        optimizer.zero_grad()
        return sum(losses).item() / microbatches

    yield step
    dist.destroy_process_group()


@contextlib.contextmanager
def stagewise(model, microbatches, **options):
    options |= {"ranks": 1, "launch": "inline", "device": "cuda", "precision": "bf16", "optimizer": adamw}
    with sw.Pipeline(model, microbatches=microbatches, **options) as pipe:
        yield lambda ids: pipe.train_step(input_ids=ids, labels=ids).loss
        for remark in pipe.plan.remarks:
            if "eagerly" in remark:
                print(remark)


def measure(contender, batches):
    """Return the median seconds of a step, the peak of reserved bytes, and the last step's loss."""
    gc.collect()
    torch.cuda.empty_cache()
    seconds = []
    with contender as step:
        for number, ids in enumerate(batches):
            if number == WARM_UP:
                torch.cuda.reset_peak_memory_stats()
            torch.cuda.synchronize()
            start = time.perf_counter()
            loss = step(ids)
            torch.cuda.synchronize()
            seconds.append(time.perf_counter() - start)
        return statistics.median(seconds[WARM_UP:]), torch.cuda.max_memory_reserved(), loss


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--microbatches", type=int, default=8)
    parser.add_argument("--rows", type=int, default=1, help="rows in a microbatch")
    parser.add_argument("--tokens", type=int, default=1024, help="tokens in a row")
    parser.add_argument("--layers", type=int, default=24)
    parser.add_argument("--steps", type=int, default=7, help="timed steps")
    given = parser.parse_args()

    torch.manual_seed(0)
    config = transformers.GPT2Config(n_layer=given.layers, n_embd=1024, n_head=16, use_cache=False)
    with torch.device("cuda"):  # where drawing the weights is quick
        model = transformers.GPT2LMHeadModel(config).train()
    model.cpu().loss_type = "ForCausalLM"
    batches = torch.randint(config.vocab_size, (WARM_UP + given.steps, given.microbatches * given.rows, given.tokens))
    two_stages = functools.partial(stagewise, schedule="interleaved")
    contenders = {
        "hand-made CUDA graph": functools.partial(hand_made_graph, shape=(given.rows, given.tokens)),
        "Stagewise, 2 stages, cuda_graphs=True": functools.partial(two_stages, cuda_graphs=True),
        "plain loop": plain_loop,
        "Stagewise, 2 stages": two_stages,
        "PyTorch's pipelining, 2 stages": torch_pipelining,
    }
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}, transformers {transformers.__version__}")
    print(f"{given.layers} layers; {given.microbatches} microbatches of {given.rows} x {given.tokens} tokens")
    print(f"{'':40}{'ms':>8}{'over the graph':>16}{'GiB reserved':>14}{'last loss':>11}")
    times = []
    for name, contender in contenders.items():
        seconds, peak, loss = measure(contender(copy.deepcopy(model), given.microbatches), batches)
        times.append(seconds)
        print(f"{name:40}{1000 * seconds:8.1f}{seconds / times[0]:16.2f}{peak / 2**30:14.1f}{loss:11.3f}", flush=True)
    if times[1] > TARGET * times[0]:
        sys.exit(f"With cuda_graphs=True, a step takes more than {TARGET} times the hand-made graph's.")


if __name__ == "__main__":
    main()

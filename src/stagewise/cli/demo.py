"""Train a small GPT across worker processes, check its gradients, and measure the speed-up."""

import argparse
import itertools
import statistics
import time
from collections.abc import Callable, Iterator
from typing import Any

import torch
from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress
from torch import Tensor, nn

import stagewise as sw
from stagewise.cli.gpt import batches, gpt, next_character_loss
from stagewise.utils import accelerator

WIDTH = 128
LENGTH = 64
ROWS = 4
"""The rows in one microbatch."""

Batches = Iterator[tuple[Tensor, Tensor]]


def adamw(parameters: Any) -> torch.optim.Optimizer:
    return torch.optim.AdamW(parameters, lr=2e-3, fused=True)


def main(steps: int) -> None:
    """Run the demo, with `steps` steps of training."""
    console = Console(highlight=False, markup=False)
    ranks = max(accelerator.count(), 2)
    microbatches = 3 * ranks
    torch.manual_seed(0)
    model = gpt(4 * ranks, WIDTH, LENGTH)
    data = batches(ROWS * microbatches, LENGTH)
    size = sum(parameter.numel() for parameter in model.parameters())
    console.print(f"A GPT of {size:,} parameters learns Python's reference manual. Starting {ranks} workers...")
    with sw.Pipeline(
        model,
        ranks=ranks,
        microbatches=microbatches,
        schedule="zb_v",
        example=next(data),
        loss_fn=next_character_loss,
        optimizer=adamw,
        launch="local",
    ) as pipe:
        console.rule("Plan")
        console.print(f"{pipe.plan}\nTransport: {pipe.transport}")
        console.rule("Training")
        _train(pipe, data, steps, console)
        console.rule("Exactness")
        inputs, target = next(data)
        check = pipe.verify(inputs, target=target)
        console.print(f"The loss and all {check.gradients} gradients match the unsplit model's, to {check.error:.0e}.")
        console.rule("Speed")
        _compare_speed(pipe, model, data, microbatches, max(steps // 8, 1), console)


def _train(pipe: sw.Pipeline, data: Batches, steps: int, console: Console) -> None:
    with Progress(*Progress.get_default_columns(), MofNCompleteColumn(), console=console) as progress:
        bar = progress.add_task("loss", total=steps)
        for step, (inputs, target) in enumerate(itertools.islice(data, steps), start=1):
            loss = pipe.train_step(inputs, target=target).loss
            progress.update(bar, advance=1, description=f"loss {loss:.3f}")
            if step == 1 or step % max(steps // 6, 1) == 0:
                console.print(f"step {step:3}  loss {loss:.3f}  {'#' * round(10 * loss)}")


def _compare_speed(
    pipe: sw.Pipeline, model: nn.Module, data: Batches, microbatches: int, rounds: int, console: Console
) -> None:
    """Time the pipeline against the unsplit model. Their steps alternate, so that a busy machine slows both alike."""
    threads = pipe.on_ranks(lambda modules, optimizer: torch.get_num_threads())[0]
    torch.set_num_threads(threads)
    device = "cuda" if accelerator.count() else "cpu"
    pipe.copy_to(model)
    optimizer = adamw(model.to(device).parameters())

    def unsplit_step(inputs: Tensor, target: Tensor) -> float:
        for x, y in zip(inputs.to(device).chunk(microbatches), target.to(device).chunk(microbatches), strict=True):
            loss = next_character_loss(model(x), y) / microbatches
            loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.item()

    def seconds(step: Callable[[Tensor, Tensor], object]) -> float:
        batch = next(data)
        start = time.perf_counter()
        step(*batch)
        return time.perf_counter() - start

    timings = [(seconds(unsplit_step), seconds(lambda x, y: pipe.train_step(x, target=y))) for _ in range(1 + rounds)]
    # The first round is a warm-up, and does not count.
    unsplit, pipelined = (statistics.median(times) for times in zip(*timings[1:], strict=True))
    console.print(
        f"One process with {threads} thread(s): {1e3 * unsplit:.0f} ms a step. The pipeline: {1e3 * pipelined:.0f} ms."
    )
    console.print(f"Speed-up: {unsplit / pipelined:.2f}x", style="bold")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=60)
    main(parser.parse_args().steps)

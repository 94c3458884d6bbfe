"""One program on DeepSpeed and on the adapter, taking turns in the same two processes. It needs DeepSpeed installed.

torchrun --standalone --nproc-per-node 2 benchmarks/compat_deepspeed.py
"""

import argparse
import math
import os
import statistics

from workloads import WORKLOADS, build, join, loss, optimizer, ratio, take_turns

from stagewise.compat import deepspeed as adapter


def program(deepspeed, work):
    deepspeed.init_distributed("gloo")
    model = deepspeed.PipelineModule(work.layers, num_stages=2, loss_fn=loss)
    config = {"train_batch_size": len(work.x), "gradient_accumulation_steps": work.microbatches, "gradient_clipping": 0}
    engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer(model.parameters()), config=config)
    return lambda: engine.train_batch(work.parts()).item()


def original():
    os.environ.setdefault("DS_ACCELERATOR", "cpu")
    import deepspeed

    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # Pipelines never use it, and it builds slowly.
    return deepspeed


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
parser.add_argument("--rounds", type=int, default=9)
arguments = parser.parse_args()
rank = join()
libraries = {"DeepSpeed": original(), "adapter": adapter}
for name in arguments.workloads:
    steps = {label: program(library, build(name)) for label, library in libraries.items()}
    seconds, losses = take_turns(steps, arguments.rounds)
    if not all(math.isclose(a, b, rel_tol=2e-3) for a, b in zip(*losses.values(), strict=True)):
        raise RuntimeError(f"On {name}, the losses differ: {losses}.")
    if rank == 0:
        times = ", ".join(f"{label} {1000 * statistics.median(runs):.0f} ms" for label, runs in seconds.items())
        print(f"{name}: {times}; the adapter is {ratio(*seconds.values()):.2f} times as fast", flush=True)

"""What exactness costs a plain cross-entropy: a step and planning, beside those of an earlier commit.

    python benchmarks/exactness.py --against 7389e97

Each version has a process of its own, with its own two workers, and they take turns.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

ROOT = Path(__file__).parents[1]
WORKLOADS = ("gpt", "llama", "mlp")


def build(name):
    """Return a model, the pipeline's options, a batch, and the plain model's forward with its loss."""
    import torch
    import workloads

    torch.manual_seed(0)
    if name == "llama":
        from transformers import LlamaConfig, LlamaForCausalLM

        sizes = {"hidden_size": 256, "intermediate_size": 768, "num_hidden_layers": 6, "num_attention_heads": 4}
        model, ids = LlamaForCausalLM(LlamaConfig(vocab_size=4096, **sizes)), torch.randint(4096, (8, 128))
        mask = torch.arange(128) < torch.randint(64, 129, (8, 1))
        batch = {"input_ids": ids, "attention_mask": mask.long(), "labels": ids.masked_fill(~mask, -100)}
        return model, {}, ((), batch), lambda: model(**batch)
    work = workloads.perceptron() if name == "mlp" else workloads.transformer(7, 1024, microbatches=8)
    model = torch.nn.Sequential(*work.layers)
    options = {"loss_fn": workloads.loss, "microbatches": work.microbatches}
    return model, options, ((work.x,), {"target": work.y}), lambda: workloads.loss(model(work.x), work.y)


def serve(name):
    """Answer each line of the input with the seconds that it took."""
    import torch
    import workloads

    import stagewise as sw

    torch.set_num_threads(1)
    model, options, (args, kwargs), forward = build(name)
    # A fixed plan, or the two versions would differ by what the planner happened to measure.
    options |= {"schedule": "1f1b", "split": "uniform", "optimizer": workloads.optimizer}
    pipe = None
    for line in sys.stdin:
        if line.strip() == "start":
            if pipe:
                pipe.close()
            pipe = sw.Pipeline(model, **options)
        start = time.perf_counter()
        if line.strip() == "step":
            pipe.train_step(*args, **kwargs)
        elif line.strip() == "forward":
            forward()
        print(json.dumps(time.perf_counter() - start), flush=True)
    pipe.close()


class Version:
    def __init__(self, source, name):
        command, pipes = [sys.executable, __file__, "--serve", name], {"stdin": -1, "stdout": -1, "text": True}
        self.process = subprocess.Popen(command, env=os.environ | {"PYTHONPATH": str(source)}, **pipes)

    def seconds(self, command):
        print(command, file=self.process.stdin, flush=True)
        return json.loads(self.process.stdout.readline())


def compare(name, earlier, plans, rounds):
    old, new = versions = [Version(source, name) for source in (earlier, ROOT / "src")]
    planning, ratios = [], []
    for _ in range(plans):
        firsts = []
        for version in versions:
            version.seconds("start")
            firsts.append(version.seconds("step"))
        planning.append((firsts[1] - firsts[0]) / statistics.median(new.seconds("forward") for _ in range(3)))
        for turn in range(rounds):
            times = {version: version.seconds("step") for version in (versions if turn % 2 else versions[::-1])}
            ratios.append(times[new] / times[old])
    for version in versions:
        version.process.communicate()
    low, median, high = statistics.quantiles(ratios, n=4)
    print(
        f"{name}: a step takes {median:.3f} times as long (quartiles {low:.3f} and {high:.3f}), and the first step, "
        f"which plans, {statistics.median(planning):.1f} plain forwards longer",
        flush=True,
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", default=WORKLOADS)
    parser.add_argument("--against", default="7389e97", help="the commit to compare with")
    parser.add_argument("--plans", type=int, default=5, help="how often each version starts anew")
    parser.add_argument("--rounds", type=int, default=16, help="steps of each version after each start")
    parser.add_argument("--serve", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.serve:
        return serve(arguments.serve)
    with tempfile.TemporaryDirectory() as folder:
        archive = subprocess.run(
            ["git", "archive", arguments.against, "src"], cwd=ROOT, capture_output=True, check=True
        )
        subprocess.run(["tar", "-x", "-C", folder], input=archive.stdout, check=True)
        for name in arguments.names:
            compare(name, Path(folder) / "src", arguments.plans, arguments.rounds)
    return None


if __name__ == "__main__":
    main()

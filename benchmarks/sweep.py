"""Train every architecture of the installed transformers at a tiny size, and compare it with the plain model.

    python benchmarks/sweep.py --output sweep.jsonl [--experts] [MODEL_TYPE ...]

Each one runs on 3 ranks inline, over two batches, and is exact, refused (a ConfigError), failed (any other
error), wrong (it ran, but the loss or a gradient differs) or not buildable (the plain model does not run small).
The reference is the plain model on the whole batch; only with batch norm in train mode is it a loop over microbatches.
With --experts, only the mixtures of experts run, on 2 ranks x 2 replicas with expert_parallel=2.
"""

import argparse
import collections
import contextlib
import importlib
import json
import multiprocessing
import os
import re
import sys
import time
import traceback
import warnings
from pathlib import Path

os.environ["HF_HUB_OFFLINE"] = "1"
sys.path.insert(0, str(Path(__file__).parents[1] / "tests" / "helpers"))

import architectures
import torch
import transformers
from transformers.models.auto.configuration_auto import model_type_to_module_name

import stagewise as sw

VERDICTS = ("exact", "refused", "failed", "wrong", "not buildable")


def blame(verdict, error):
    lines = "".join(traceback.format_exception(error.__cause__ or error)).splitlines()
    return {"verdict": verdict, "reason": f"{type(error).__name__}: {error}"[:3000], "traceback": lines[-14:]}


def examine(name, report, options):
    """Report twice, so that a crash or a hang is put down to the plain model or to the pipeline."""
    try:
        case = architectures.build(name)
    except Exception as error:
        report(blame("not buildable", error))
        return
    facts = {"class": type(case.model).__name__, "head": case.head, "inputs": list(case.batches[0])}
    report(facts | {"batch_norm": case.batch_norm, "float32": case.float32, "passed_over": case.passed_over})
    try:
        architectures.compare(case, **options)
        report({"verdict": "exact"})
    except architectures.Mismatch as error:
        report(blame("wrong", error))
    except sw.ConfigError as error:
        report(blame("refused", error))
    except Exception as error:
        report(blame("failed", error))


def isolated(name, seconds, options):
    """In a fork, which costs no imports and takes any crash or changed global with it."""
    context, start, record = multiprocessing.get_context("fork"), time.monotonic(), {"name": name}
    reader, writer = context.Pipe(duplex=False)
    child = context.Process(target=examine, args=(name, writer.send, options), daemon=True)
    child.start()
    writer.close()
    reason = f"took more than {seconds:g} s"
    try:
        while "verdict" not in record and reader.poll(seconds):
            record |= reader.recv()
    except EOFError:
        reason = "the process died"
    finally:
        child.kill()
        child.join()
        reader.close()
    if "verdict" not in record:
        record |= {"verdict": "failed" if "class" in record else "not buildable", "reason": reason}
    return record | {"seconds": round(time.monotonic() - start, 1)}


def is_mixture(name):
    """Whether a type's source defines a layer of experts, with the common interface or without."""
    folder = Path(transformers.models.__file__).parent / model_type_to_module_name(name)
    pattern = re.compile(r"^class \w*(Expert|Mo[eE]Block|MoE)\w*\(nn\.Module", re.MULTILINE)
    return any(pattern.search(file.read_text()) for file in folder.glob("modeling_*.py"))


def summarize(records):
    counts = collections.Counter(record["verdict"] for record in records)
    print(f"transformers {transformers.__version__}:", ", ".join(f"{counts[key]} {key}" for key in VERDICTS))
    for verdict in VERDICTS[1:]:
        groups = collections.defaultdict(list)
        for record in records:
            if record["verdict"] == verdict:
                groups[re.sub(r"\d+", "N", record["reason"].partition("\n")[0])[:140]].append(record["name"])
        for reason, names in sorted(groups.items(), key=lambda group: -len(group[1])):
            print(f"{verdict} ({len(names)}): {reason}\n    {' '.join(names)}")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", help="model types; all of them if left out")
    parser.add_argument("--output", type=Path, help="append a JSON line for each architecture")
    parser.add_argument("--seconds", type=float, default=15, help="limit for the plain model, and for the pipeline")
    parser.add_argument("--experts", action="store_true", help="divide the experts of each mixture")
    arguments = parser.parse_args()
    if unknown := set(arguments.names) - set(architectures.model_types()):
        parser.error(f"unknown model types: {', '.join(sorted(unknown))}")
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    # Pay for the lazy imports once, not in every fork.
    importlib.import_module("torch._dynamo")
    with contextlib.suppress(Exception):
        architectures.compare(architectures.build("llama"))
    records = []
    names, options = arguments.names or architectures.model_types(), {}
    if arguments.experts:
        names = list(filter(is_mixture, names))
        options = {"ranks": 2, "replicas": 2, "expert_parallel": 2, "schedule": "zb_h1"}
    for name in names:
        records.append(record := isolated(name, arguments.seconds, options))
        print(f"{name}: {record['verdict']}", file=sys.stderr, flush=True)
        if arguments.output:
            with arguments.output.open("a") as file:
                print(json.dumps(record), file=file)
    summarize(records)


if __name__ == "__main__":
    main()

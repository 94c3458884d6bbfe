"""Where the time of a step goes, from `pipe.profile`. Run it under torchrun, on 2 processes.

Each part is the mean of the two ranks', in units of half the plain loop's step in the same round. Parts that add up
to 1 are an efficiency of 1.
"""

import argparse

import peers
from workloads import WORKLOADS, build, join, pipeline, ratio, take_turns


def parts(step):
    """The seconds of both ranks together."""
    update = sum(span.end - span.start for spans in step.spans for span in spans if span.action is None)
    whole, busy = len(step.spans) * step.seconds, sum(step.busy)
    return {"actions": busy - update, "update": update, "waiting": whole - busy, "step": whole}


def breakdown(name, rounds):
    work = build(name)
    with pipeline(work) as pipe:
        steps = {"plain": peers.plain(build(name)), "ours": lambda: parts(pipe.profile(work.x, target=work.y).measured)}
        seconds, results = take_turns(steps, rounds)
        planned = pipe.plan.predicted.idle
    measured = results["ours"][-rounds:]
    return {part: ratio([own[part] for own in measured], seconds["plain"]) for part in measured[0]}, planned


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
parser.add_argument("--rounds", type=int, default=9)
arguments, rank = parser.parse_args(), join()
for name in arguments.workloads:
    found, planned = breakdown(name, arguments.rounds)
    if rank == 0:
        shares = "  ".join(f"{part} {share:.2f}" for part, share in found.items())
        print(f"{name:8} {shares}  idle in the plan {planned:.0%}", flush=True)

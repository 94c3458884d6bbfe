"""Stagewise, untuned, beside PyTorch's pipelining and DeepSpeed. `make bench` runs it, and it draws the chart.

All take turns in the same two processes. A speed-up is the plain loop's step over the pipeline's, so 2 is even
shares with no waiting; above that, the pipeline also does the work itself more cheaply.
"""

import argparse
import importlib.util
import math
from pathlib import Path

import peers
from workloads import WORKLOADS, build, join, peak_mebibytes, pipeline, ratio, take_turns

COLOURS = {"Stagewise": "#1f7ae0", "PyTorch": "#e08a1f", "DeepSpeed": "#8d949c"}


def stagewise(work):
    pipe = pipeline(work)
    return lambda: pipe.train_step(work.x, target=work.y).loss


def race(name, rounds):
    """Each pipeline's speed-up, and each contender's peak memory."""
    times = peers.layer_times(build(name))
    steps = {"plain": peers.plain(build(name))}
    for schedule, (_, placement) in peers.TORCH_SCHEDULES.items():
        steps[f"PyTorch {schedule}"] = peers.pytorch(build(name), schedule, peers.balanced(times, placement))
    if importlib.util.find_spec("deepspeed"):
        steps["DeepSpeed"] = peers.deepspeed(build(name), peers.balanced(times, (0, 1)))
    steps["Stagewise"] = stagewise(build(name))
    seconds, losses = take_turns(steps, rounds)
    for contender, own in losses.items():
        if not all(math.isclose(a, b, rel_tol=2e-3) for a, b in zip(own, losses["plain"], strict=True)):
            raise RuntimeError(f"On {name}, {contender} has the losses {own}, and the plain loop {losses['plain']}.")
    speed_ups = {contender: ratio(seconds["plain"], own) for contender, own in seconds.items() if contender != "plain"}
    return speed_ups, peak_mebibytes(steps)


def chart(results):
    """A group of bars for each workload: each library at its best."""
    shapes, top = [], 34
    for name, found in results.items():
        shapes.append(f'<text x="0" y="{top + 12}" font-weight="bold">{name}</text>')
        for library, colour in COLOURS.items():
            if own := {contender: value for contender, value in found.items() if contender.startswith(library)}:
                best, end = max(own, key=own.get), 70 + 180 * max(own.values())
                shapes.append(f'<rect x="70" y="{top}" width="{end - 70:.0f}" height="15" fill="{colour}"/>')
                shapes.append(f'<text x="{end + 6:.0f}" y="{top + 12}">{own[best]:.2f}x {best}</text>')
                top += 18
        top += 12
    title = '<text x="70" y="16">Speed-up over a plain PyTorch loop, on 2 CPU ranks</text>'
    head = f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 700 {top}" width="700" fill="#7d858e" '
    return "\n".join([head + 'font-family="sans-serif" font-size="13">', title, *shapes, "</svg>\n"])


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
parser.add_argument("--rounds", type=int, default=9)
parser.add_argument("--chart", type=Path, help="where to write the SVG")
arguments, rank, results = parser.parse_args(), join(), {}
for name in arguments.workloads:
    found, peaks = race(name, arguments.rounds)
    results[name] = found
    if rank == 0:
        best = max(value for contender, value in found.items() if contender != "Stagewise")
        print(f"\n{name}: Stagewise is {found['Stagewise'] / best:.2f} times as fast as the best other")
        for contender, value in ({"plain": 1.0} | found).items():
            print(f"  {contender:24} efficiency {value / 2:.2f}, peak {peaks[contender]:5.0f} MiB", flush=True)
if rank == 0 and arguments.chart:
    arguments.chart.write_text(chart(results))

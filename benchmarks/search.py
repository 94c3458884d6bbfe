"""Compare `auto` with the best outside scheduler, and time the search. Run: python benchmarks/search.py"""

import json
import statistics
import sys
import time
from collections.abc import Sequence
from pathlib import Path

from stagewise.plan.actions import chain
from stagewise.plan.make import make_schedule
from stagewise.plan.named import v
from stagewise.plan.programs.timeline import makespan, simulate
from stagewise.plan.schedule import Schedule
from stagewise.plan.search import QUICK, Problem, solve
from stagewise.plan.units import Cost

REFERENCE = Path(__file__).parents[1] / "tests" / "data" / "schedule_reference.json"
PROFILED, LATENCY = (18522, 18086, 9337), 601
ALLOWED_SECONDS = 20


def timed(schedule: Schedule, costs: Sequence[float], latency: float) -> float:
    forward, backward, weight = (cost * schedule.ranks / schedule.stages for cost in costs)
    cost = Cost(forward, backward, weight, backward + weight)
    return makespan(simulate(schedule.orders, chain(schedule.stages), lambda a: getattr(cost, a.kind), latency))


def against_reference() -> bool:
    print("ranks microbatches     F latency peak       auto    outside   gain  over bound")
    gains, gaps = [], []
    for case in json.loads(REFERENCE.read_text())["cases"]:
        ranks, count, costs, latency = (case[key] for key in ("ranks", "microbatches", "costs", "latency"))
        for limit, best, bound in zip((ranks, 2 * ranks), case["best"], case["bound"], strict=True):
            schedule = make_schedule("auto", ranks, count, costs=costs, latency=latency, max_activations=limit)
            found = timed(schedule, costs, latency)
            gains.append(1 - found / best)
            gaps.append(found / bound - 1)
            row = f"{ranks:5} {count:12} {costs[0]:5} {latency:7} {limit:4}"
            print(f"{row} {found:10.1f} {best:10.1f} {gains[-1]:6.2%} {gaps[-1]:11.2%}")
    faster, slower = sum(gain > 0 for gain in gains), sum(gain < 0 for gain in gains)
    print(f"Of {len(gains)} cases, auto is faster in {faster} and slower in {slower}.")
    print(f"It is at the lower bound in {gaps.count(0)}, and at most {max(gaps):.2%} over it.")
    return not slower


def at_scale(ranks: int = 64, count: int = 256) -> bool:
    longest, named = 0.0, timed(make_schedule("zb_v", ranks, count), PROFILED, LATENCY)
    for limit in ranks // 2, ranks, 2 * ranks:
        start = time.perf_counter()
        schedule = make_schedule("auto", ranks, count, costs=PROFILED, latency=LATENCY, max_activations=limit)
        seconds = time.perf_counter() - start
        longest, ratio = max(longest, seconds), timed(schedule, PROFILED, LATENCY) / named
        print(f"{ranks} ranks, {count} microbatches, peak {limit}: {seconds:.1f} s, {ratio:.3f} of zb_v's makespan")
    return longest < ALLOWED_SECONDS


def quick() -> None:
    costs = [Cost(1 + stage / 10, 1, 0.9, 1.8) for stage in range(4)]
    for count in 4, 32:
        times = []
        for _ in range(21):
            start = time.perf_counter()
            solve(Problem(v(2), count, costs, 0.3, [1] * 4, [4, 4]), QUICK)
            times.append(time.perf_counter() - start)
        print(f"Quick effort, 2 ranks in a V, {count} microbatches: {1e3 * statistics.median(times):.0f} ms")


if __name__ == "__main__":
    passed = [against_reference(), at_scale()]
    quick()
    sys.exit(0 if all(passed) else 1)

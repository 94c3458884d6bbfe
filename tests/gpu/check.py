"""Check on a real GPU what the simulated device cannot:    make gpu-check

It needs one GPU and no network, and ends within ten minutes. The most important parts come first, and each line of
their output is written to the terminal and to `gpu-check.txt` as it comes. A part that runs out of time has failed.
"""

import argparse
import os
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

ROOT = Path(__file__).parents[2]
SECONDS = 570
GRACE = 10  # for a part that is interrupted to report its failures

IN_PROCESSES = [f"tests/gpu/test_{name}.py" for name in ("nccl", "device_memory", "launches_on_gpus", "doctor_on_gpus")]
SIMULATION = "tests/gpu/test_simulation.py"


def pytest(cores_per_test, *arguments):
    workers = min(max(os.cpu_count() // cores_per_test, 1), 12)  # each process takes about 1 GiB of the GPU
    options = ["-v", "--tb=short", "-rfEs", "-p", "no:cacheprovider", "-n", str(workers), "--dist", "worksteal"]
    return ["-m", "pytest", *options, *arguments]


PARTS = {
    "tests": (170, pytest(1, "tests/gpu", *(f"--ignore={file}" for file in [*IN_PROCESSES, SIMULATION]))),
    "benchmark": (100, ["benchmarks/gpu.py"]),
    "processes": (280, pytest(2, *IN_PROCESSES)),
}
"""Each part's most seconds, and its arguments for Python. NCCL's ranks share the GPU in the last."""


def run(arguments, seconds, log):
    """Run Python, and copy its output to the terminal and the log. Return whether it has succeeded in time."""
    path = os.pathsep.join(filter(None, [str(ROOT / "src"), os.environ.get("PYTHONPATH")]))
    variables = {"PYTHONPATH": path, "PYTHONUNBUFFERED": "1", "OMP_NUM_THREADS": "1", "HF_HUB_OFFLINE": "1"}
    variables |= dict.fromkeys(("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"), "lo")
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    process = subprocess.Popen(
        [sys.executable, *arguments], cwd=ROOT, env=os.environ | variables, process_group=0, **pipes
    )
    copying = threading.Thread(target=lambda: [say(line.rstrip(), log) for line in process.stdout], daemon=True)
    copying.start()
    try:
        return process.wait(seconds) == 0
    except subprocess.TimeoutExpired:
        say(f"Interrupted after {seconds:.0f} s.", log)
        return False
    finally:
        for number in (signal.SIGINT, signal.SIGKILL):  # also for any process that a test has left
            try:
                os.killpg(process.pid, number)
            except ProcessLookupError:
                break
            copying.join(GRACE)
        copying.join(1)


def say(line, log):
    for file in (sys.stdout, log):
        print(line, file=file, flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("parts", nargs="*", default=list(PARTS), help=f"some of: {', '.join(PARTS)}")
    parser.add_argument("--log", default="gpu-check.txt")
    given = parser.parse_args()
    if unknown := set(given.parts) - set(PARTS):
        parser.error(f"there is no part called {min(unknown)}")
    deadline, outcomes = time.monotonic() + SECONDS, {}
    with open(given.log, "w") as log:
        is_real = "import sys, torch; sys.exit(not (torch.version.cuda and torch.cuda.is_available()))"
        if not run(["-c", is_real], 60, log):
            sys.exit("This needs a real GPU and a CUDA build of torch. `make test` runs the tests on a simulated one.")
        for name in given.parts:
            (seconds, arguments), start = PARTS[name], time.monotonic()
            passed = run(arguments, min(seconds, deadline - start), log)
            outcomes[name] = passed
            say(f"gpu-check: {name} {'passed' if passed else 'FAILED'} in {time.monotonic() - start:.0f} s", log)
    sys.exit(not all(outcomes.values()))


if __name__ == "__main__":
    main()

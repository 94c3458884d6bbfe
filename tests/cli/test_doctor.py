"""`stagewise doctor` in real processes. A `sitecustomize` module puts faults into its workers."""

import os
import re
import signal
import subprocess
import sys
import textwrap
import time

import pytest
from processes import assert_ended, environment, is_running

from stagewise.cli.doctor import privacy
from stagewise.cli.doctor.report import CHECKS

DOCTOR = ["-m", "stagewise", "doctor"]
TORCHRUN = ["-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1", "--nproc-per-node", "2"]
SITE = """
import os, pathlib, sys
if "stagewise.cli.doctor.worker" in sys.orig_argv:
    import ctypes, resource
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    pathlib.Path(__file__).with_name(f"{os.getpid()}.pid").touch()
    rank = int(os.environ.get("RANK", 0))

    def block_in_native_code():
        while True:
            ctypes.PyDLL(None).sleep(1000)  # This keeps the GIL.

    def before_each_pipeline(fault):
        from stagewise import Pipeline
        construct = Pipeline.__init__
        Pipeline.__init__ = lambda self, model, **options: (fault(options), construct(self, model, **options))[1]
"""


class Doctor:
    """Runs the command on the CPU, with `fault` as code that each worker runs first."""

    def __init__(self, folder):
        self.folder, self.process = folder, None

    def start(self, *arguments, fault=""):
        (self.folder / "sitecustomize.py").write_text(SITE + textwrap.indent(textwrap.dedent(fault), "    "))
        variables = environment(CUDA_VISIBLE_DEVICES="", MY_TOKEN="hf_0123456789")
        variables["PYTHONPATH"] = f"{self.folder}{os.pathsep}{variables['PYTHONPATH']}"
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        self.process = subprocess.Popen([sys.executable, *arguments], env=variables, **pipes)

    def finish(self):
        """Return the exit status, once no worker is left."""
        self.out, self.err = self.process.communicate(timeout=100)
        assert self.workers() and not any(map(is_running, self.workers()))
        return self.process.returncode

    def run(self, *arguments, fault=""):
        self.start(*arguments, fault=fault)
        return self.finish()

    def workers(self):
        return [int(path.stem) for path in self.folder.glob("*.pid")]

    def row(self, check):
        """Return the check's only row, with its further lines, and without its name."""
        (text,) = re.findall(rf"^{check}  +(.*(?:\n {{40}}.*)*)", self.out, re.MULTILINE)
        return text

    def results(self):
        return {check: self.row(check).partition("  ")[0] for check in CHECKS}


@pytest.fixture
def doctor(tmp_path):
    doctor = Doctor(tmp_path)
    yield doctor
    if doctor.process.poll() is None:
        doctor.process.terminate()
        doctor.process.communicate(timeout=60)
    assert_ended(doctor.workers())


def ending_at(check, result):
    index = CHECKS.index(check)
    return dict.fromkeys(CHECKS[:index], "passed") | {check: result} | dict.fromkeys(CHECKS[index + 1 :], "not run")


HEALTHY = dict.fromkeys(CHECKS, "passed") | {"cuda graphs": "skipped"}


@pytest.mark.parametrize(
    ("command", "workers"),
    [(DOCTOR, 2), (TORCHRUN + DOCTOR, 2), (["-m", "stagewise", "launch", "--num-gpus", "3", "doctor"], 3)],
    ids=["machine", "torchrun", "launch"],
)
def test_all_is_well(doctor, command, workers):
    assert doctor.run(*command) == 0, doctor.out + doctor.err
    assert doctor.results() == HEALTHY
    assert len(doctor.workers()) == workers and f"ranks={workers}," in doctor.row("pipeline")
    assert re.match(r"Stagewise \d.*, torch \d.*, Python 3", doctor.out)
    assert re.search(r"cpu, .* GiB", doctor.row("devices"))
    assert re.search(r"(shared memory|gloo), .* GB/s .* latency \d+ us", doctor.row("transport"))
    assert 0 < float(doctor.row("pipeline").split()[1]) < 1e-5 < float(doctor.row("bf16").split()[1])
    assert doctor.out.endswith("\nOK: 12 passed, 1 skipped.\n")


def test_each_fault_fails_its_own_check_and_the_others_go_on(doctor):
    fault = """
        import socket, torch
        from stagewise.runtime.autograd import offload
        offload.SMALLEST = 2**40
        current, gelu, step = {}, torch.nn.functional.gelu, torch.optim.SGD.step

        def note(options):
            current.clear()
            current.update(options)
            if options.get("precision") == "fp16":
                host, home = socket.gethostname(), pathlib.Path.home()
                raise OSError(f"[red]{host}[/] 10.1.2.3 {home}/a/b.py hf_0123456789 \\x1b")

        def wrong_gelu(x):
            if rank == 1 and current.get("shard") == "gradients" and x.requires_grad:
                x.register_hook(lambda gradient: 1.01 * gradient)
            return gelu(x)

        before_each_pipeline(note)
        torch.nn.functional.gelu = wrong_gelu
        torch.optim.SGD.step = lambda self: None if rank == 1 and current.get("shard") == "optimizer" else step(self)
    """
    assert doctor.run(*DOCTOR, fault=fault) == 1
    failed = ["shard=optimizer", "shard=gradients", "fp16", "offload"]
    assert doctor.results() == HEALTHY | dict.fromkeys(failed, "FAILED")
    assert "The update of" in doctor.row("shard=optimizer")
    assert re.search(r"differs from the unsplit model in: .*1\.up\.weight", doctor.row("shard=gradients"))
    assert doctor.row("fp16").endswith(r"OSError: [red]<name>[/] <address> .../b.py <secret> \x1b")
    assert "Only 0% of the watched activations" in doctor.row("offload")
    assert f"Not OK ({', '.join(failed)})" in doctor.out


def test_a_hang_ends_at_the_deadline_and_shows_where_it_is(doctor):
    fault = "before_each_pipeline(lambda options: rank == 1 and block_in_native_code())"
    doctor.start(*DOCTOR, "--timeout", "10", fault=fault)
    start = time.monotonic()
    assert doctor.finish() == 1
    assert 10 < time.monotonic() - start < 20
    assert doctor.results() == ending_at("transport", "TIMED OUT")
    assert re.search(r'worker 1:\n.*\n.*File ".../sitecustomize.py", line \d+ in block_in_native_code', doctor.out)


@pytest.mark.parametrize("launcher", [[], TORCHRUN], ids=["machine", "torchrun"])
def test_a_crash_names_its_check(doctor, launcher):
    fault = "before_each_pipeline(lambda options: rank == 1 and 'replicas' in options and ctypes.string_at(0))"
    assert doctor.run(*launcher, *DOCTOR, fault=fault) == 1
    assert doctor.results() == ending_at("replicas", "STOPPED" if launcher else "FAILED")
    cause = doctor.err if launcher else doctor.out
    assert "Worker 1 was killed by signal 11" in cause and "in string_at" in cause


def test_an_error_that_leaves_the_other_workers_waiting_is_shown(doctor):
    impatient = "from stagewise.cli import app, doctor; doctor.supervisor._FAILURE_SECONDS = 0.5; app.main()"
    assert doctor.run("-c", impatient, "doctor", fault="before_each_pipeline(lambda options: 1 / (1 - rank))") == 1
    assert doctor.results() == ending_at("transport", "FAILED")
    assert "worker 1: ZeroDivisionError" in doctor.row("transport")


def test_a_device_that_fails_on_another_worker_is_reported_by_the_first(doctor):
    fault = """
        import torch
        if rank == 1:
            torch.Tensor.__matmul__ = torch.Tensor.add
    """
    assert doctor.run(*TORCHRUN, *DOCTOR, fault=fault) == 1
    assert doctor.results() == ending_at("devices", "FAILED")
    assert "worker 1: A matrix product on cpu sums to 8192" in doctor.row("devices")


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL], ids=["ctrl-c", "killed"])
def test_a_stuck_worker_does_not_outlive_the_command(doctor, number):
    if number == signal.SIGKILL and sys.platform != "linux":
        pytest.skip("only Linux ends a process with its parent")
    doctor.start(*DOCTOR, fault="block_in_native_code()")
    deadline = time.monotonic() + 30
    while not doctor.workers():
        assert time.monotonic() < deadline
        time.sleep(0.05)
    doctor.process.send_signal(number)
    assert_ended(doctor.workers())
    if number == signal.SIGINT:
        assert doctor.finish() == 130
        assert doctor.results() == ending_at("start-up", "STOPPED")


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (
            "Connect [10.0.0.7]:29500 failed, as did fe80::1%eth0.",
            "Connect [<address>]:29500 failed, as did <address>%eth0.",
        ),
        ("to 2001:db8::7: refused by 10.0.0.7.", "to <address>: refused by <address>."),
        ("gpu-17:41:41 [0] NCCL WARN at 12:30:45", "<name>:41:41 [0] NCCL WARN at 12:30:45"),
        ("No /home/Ann Lee/env/lib/x.so or '/data/project/y'", "No .../x.so or '.../y'"),
        ("GET https://ann:pass@example.com/x?key=1 failed", "GET <address> failed"),
        ("c10::Error in torch 2.13.0 at 3 GB/s", "c10::Error in torch 2.13.0 at 3 GB/s"),
    ],
)
def test_nothing_private_is_left(monkeypatch, text, expected):
    monkeypatch.setenv("HOME", "/home/Ann Lee")
    assert privacy.scrubbed(text, ["gpu-17"]) == expected

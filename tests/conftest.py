import gc
import os
import signal
import subprocess
import tempfile
from pathlib import Path

import forks
import pytest
import simulated_cuda
import torch
from simulated_cuda import build

GPU_TESTS = Path(__file__).with_name("gpu")

pytest.register_assert_rewrite("oracle", "cases", "processes", "trainers", "lightning_runs")
pytest_plugins = ["ray_scripts"]
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"  # or TRL reports each trainer that is made
os.environ["USE_HUB_KERNELS"] = "0"  # or transformers downloads GPU kernels for a model from `from_pretrained`
os.environ["LOCAL_KERNELS"] = f"kernels-community/quantization-bitsandbytes={os.devnull}"  # and bitsandbytes its own
torch.set_num_threads(1)
signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell starts a job in the background with it ignored


def pytest_addoption(parser):
    parser.addoption("--part", choices=["cpu", "gpu"], help="run only the tests outside tests/gpu, or only those in it")


def pytest_configure(config):
    if simulated_cuda.is_active():
        # Each of xdist's workers has its own file, which the processes that it starts inherit.
        folder = tempfile.TemporaryDirectory(prefix="simulated-cuda-")
        config.add_cleanup(folder.cleanup)
        os.environ["SIMULATED_CUDA_FAULTS"] = os.path.join(folder.name, "faults")


def pytest_report_header(config):
    if config.getoption("part") == "cpu":
        return None
    if not torch.cuda.is_available():
        return f"CUDA device: none. Each test in tests/gpu {_no_device_reason()}"
    if simulated_cuda.is_active():
        return f"CUDA device: {torch.cuda.device_count()} simulated on the CPU, with torch {torch.__version__}"
    return f"CUDA device: {torch.cuda.device_count()} x {torch.cuda.get_device_name()}, with torch {torch.__version__}"


def pytest_ignore_collect(collection_path, config):
    if collection_path.is_file() and not _is_in_part(collection_path, config):
        return True
    return None


SLOW = {
    "test_recipes.py::test_from_a_sharegpt_folder_and_a_config_file_to_a_merged_model",
    "test_examples.py::test_a_loss_over_the_whole_batch_follows_plain_pytorch[dpo]",
    "test_examples.py::test_a_loss_over_the_whole_batch_follows_plain_pytorch[embeddings]",
    "test_examples.py::test_a_trl_example_with_its_ranks_in_this_process[grpo-config]",
    "test_trainer_jobs.py::test_a_launchers_processes_are_one_replica[accelerate]",
    "test_trainer_jobs.py::test_a_launchers_processes_are_one_replica[stagewise]",
    "test_package.py::test_the_wheels_command_tunes_a_model_on_worker_processes",
    "test_ray.py::test_on_the_users_cluster",
    "test_random_layouts.py::test_in_processes[gloo-101]",
    "test_torchrun.py::test_every_hard_case[4-schedules3-gloo-gloo]",
    "test_torchrun.py::test_a_stuck_rank_and_one_that_leaves_are_named[gloo]",
    "test_grids_in_processes.py::test_two_ranks_by_two_replicas_or_tensor_parallel_ranks[gloo]",
    "test_nccl.py::test_random_layouts_with_checkpoints_and_faults",
    "test_nccl.py::test_the_hard_cases[4]",
    "test_nccl.py::test_every_schedule[4-{}]",
}
"""These count as `thorough`, so that the usual run stays under 40 minutes on a slow machine, unless it has a GPU."""


def pytest_collection_modifyitems(config, items):
    has_real_gpu = torch.cuda.is_available() and not simulated_cuda.is_active()
    for item in items:
        if f"{item.path.name}::{item.name}" in SLOW and not has_real_gpu:
            item.add_marker(pytest.mark.thorough)
    # A file that is named on the command line is collected even if it is ignored.
    items[:] = [item for item in items if _is_in_part(item.path, config)]
    if not torch.cuda.is_available():
        # pytest gives the reason of the first `skipif`, so this one goes before those of the tests.
        skip = pytest.mark.skipif(True, reason=_no_device_reason())
        for item in items:
            if item.path.is_relative_to(GPU_TESTS):
                item.add_marker(skip, append=False)


def _is_in_part(path, config):
    part = config.getoption("part")
    return part is None or path.is_relative_to(GPU_TESTS) == (part == "gpu")


def _no_device_reason():
    if simulated_cuda.is_active():
        return "needs a device, and CUDA_VISIBLE_DEVICES hides the simulated ones"
    if obstacle := build.obstacle():
        return f"needs a GPU, since {obstacle}"
    return "needs a GPU, or the simulated device: python tests/helpers/simulated_cuda python -m pytest tests/gpu"


def pytest_collection_finish():
    gc.freeze()  # or every collection goes through all of torch and transformers


@pytest.fixture(autouse=True)
def _seeded_and_precise():
    """In float64, a wrong gradient cannot hide among rounding errors."""
    torch.manual_seed(0)
    torch.set_default_dtype(torch.float64)
    yield
    torch.set_default_dtype(torch.float32)


@pytest.fixture(autouse=True)
def _forked_workers(request):
    """Local workers are new interpreters only in tests that are marked `cold`, and on a real GPU."""
    cold = request.node.get_closest_marker("cold") or not forks.is_possible()
    with forks.workers_from(subprocess.Popen if cold else forks.Forked):
        yield


@pytest.fixture(autouse=True)
def _no_faults_on_the_simulated_device():
    """A fault fails the test even if its error was caught, or if it happened in another process."""
    yield
    if simulated_cuda.is_active() and (faults := simulated_cuda.take_faults()):
        pytest.fail("\n".join(["The simulated device found faults:", *dict.fromkeys(faults)]), pytrace=False)

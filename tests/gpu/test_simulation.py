"""The simulated device finds what it claims to find, and leaves correct programs alone."""

import contextlib
import copy
import datetime
import gc
import os
import sys
import threading
import warnings
from concurrent.futures import Future, wait

import pytest
import simulated_cuda
import torch
import torch.distributed as dist
from processes import TESTS, forked, job, python, run, write
from simulated_cuda import take_faults
from torch import nn
from torch.utils.checkpoint import checkpoint

pytestmark = pytest.mark.skipif(not simulated_cuda.is_active(), reason="tests the simulated device")
two_devices = pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two devices")
LAUNCHER = TESTS / "helpers" / "simulated_cuda"
MIB = 2**20


def ones(size=4, device="cuda"):
    return torch.ones(size, device=device, dtype=torch.float32)


def assert_one_fault(start):
    (fault,) = take_faults()
    assert fault.startswith(start)


def side_stream():
    """Return a stream that follows the work that the current one has now."""
    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    return stream


# Streams


def test_a_missing_wait_is_caught():
    x = ones()
    with torch.cuda.stream(torch.cuda.Stream()), pytest.raises(RuntimeError, match="A wait is missing: aten::add"):
        x + 1
    assert_one_fault("A wait is missing")


WAYS_TO_ORDER = {
    "wait_stream": lambda side: side.wait_stream(torch.cuda.current_stream()),
    "wait_event": lambda side: side.wait_event(torch.accelerator.current_stream().record_event()),
    "synchronize": lambda side: torch.accelerator.synchronize(),
    "item": lambda side: ones(1).item(),
    "query": lambda side: torch.cuda.current_stream().record_event().query(),
}


@pytest.mark.parametrize("way", WAYS_TO_ORDER)
@pytest.mark.parametrize("kind", ["cuda", "generic"])
def test_a_wait_orders_two_streams(way, kind):
    x = ones()
    side = torch.cuda.Stream() if kind == "cuda" else torch.Stream()
    WAYS_TO_ORDER[way](side)
    with side:
        assert (x + 1).tolist() == [2] * 4


def test_a_write_must_wait_for_a_read_of_the_same_bytes_only():
    x = ones()
    with torch.cuda.stream(side_stream()):
        x[:2].sum()
    x[2:].zero_()
    with pytest.raises(RuntimeError, match="writes memory that aten::sum"):
        x[1:].zero_()
    torch.cuda.synchronize()
    assert_one_fault("A wait is missing")


@pytest.mark.parametrize("remedy", [None, "record_stream", "wait_stream"])
def test_a_missing_record_stream_is_caught(remedy):
    x, side = ones(), side_stream()
    with torch.cuda.stream(side):
        x.sum()
    if remedy == "record_stream":
        x.record_stream(side)
    elif remedy == "wait_stream":
        torch.cuda.current_stream().wait_stream(side)
    del x
    assert [fault.partition(":")[0] for fault in take_faults()] == ([] if remedy else ["A record_stream is missing"])


def test_a_fault_in_a_child_process_fails_the_test(tmp_path):
    child = """
        import torch
        x, side = torch.ones(4, device="cuda"), torch.cuda.Stream()
        side.wait_stream(torch.cuda.current_stream())
        with side:
            x.sum()
        del x
        """
    test = tmp_path / "test_parent.py"
    test.write_text(f"from processes import python\ndef test(): python({str(write(tmp_path, child))!r})")
    parent = f"import pytest; print(pytest.main(['-p', 'conftest', '--rootdir', {str(tmp_path)!r}, {str(test)!r}]))"
    output = forked("-P", "-c", parent, cwd=tmp_path)
    assert "The simulated device found faults:\nA record_stream is missing" in output
    assert output.split()[-1] == str(pytest.ExitCode.TESTS_FAILED)


def test_events_measure_time():
    for kind in (torch.cuda.Event, torch.Event):
        start, end = kind(enable_timing=True), kind(enable_timing=True)
        start.record()
        ones().sum()
        end.record(torch.cuda.current_stream())
        end.synchronize()
        assert start.elapsed_time(end) > 0


# Devices


@pytest.mark.parametrize("other", ["cpu", pytest.param("cuda:1", marks=two_devices)])
def test_mixed_devices_are_refused(other):
    x, y = ones(), ones(device=other)
    with pytest.raises(RuntimeError, match=f"same device, but found at least two devices, cuda:0 and {other}"):
        x + y
    assert (x + y.to(x.device) + torch.tensor(1.0)).tolist() == [3] * 4


@two_devices
def test_the_current_device_decides_where_a_tensor_is_made():
    assert torch.accelerator.is_available()
    assert torch.accelerator.current_accelerator().type == "cuda"
    assert torch.accelerator.device_count() == torch.cuda.device_count()
    with torch.accelerator.device_index(1):
        assert ones().device.index == torch.cuda.current_device() == torch.cuda.Stream().device.index == 1
    assert ones().device.index == 0


@pytest.mark.parametrize("when", ["before the start", "after the import"])
def test_cuda_visible_devices_picks_physical_devices(tmp_path, when):
    variables, setting = {"CUDA_VISIBLE_DEVICES": "3,1"}, ""
    if when == "after the import":
        variables, setting = {"CUDA_VISIBLE_DEVICES": "0"}, "os.environ['CUDA_VISIBLE_DEVICES'] = '3,1'"
    source = f"""
        import os, torch
        {setting}
        print([torch.cuda.get_device_properties(index).uuid.int for index in range(torch.cuda.device_count())])
        """
    assert python(LAUNCHER, "--gpus", 4, sys.executable, write(tmp_path, source), **variables).endswith("[3, 1]\n")


def test_a_child_whose_path_is_copied_from_its_parent_sees_the_devices():
    """A local Ray cluster starts its processes in this way."""
    source = "import torch; print(torch.cuda.device_count())"
    assert python("-c", source, PYTHONPATH=os.pathsep.join(sys.path)) == f"{torch.cuda.device_count()}\n"


def test_a_process_that_does_not_import_torch_loads_nothing():
    source = "import sys; print('torch' in sys.modules, 'libtorch' in open('/proc/self/maps').read())"
    assert python("-c", source) == "False False\n"


def test_without_a_compiler_the_launcher_says_so_or_steps_aside():
    launch = [sys.executable, LAUNCHER]
    with pytest.raises(AssertionError, match="needs a C\\+\\+ compiler"):
        run([*launch, "true"], CXX="no-such-compiler")
    assert run([*launch, "--if-possible", "echo", "ran"], CXX="no-such-compiler") == "ran\n"


# Waits


@contextlib.contextmanager
def sync_debug_mode(mode):
    torch.cuda.set_sync_debug_mode(mode)
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


def count_waits(action):
    """Return how often the action waits for the device, and how many of those waits torch warns about."""
    before = simulated_cuda.waits()
    with warnings.catch_warnings(record=True) as caught, sync_debug_mode("warn"):
        warnings.simplefilter("always")
        action()
    return simulated_cuda.waits() - before, sum("a synchronizing CUDA operation" in str(w.message) for w in caught)


WAITS = {
    "item": (lambda x: x.sum().item(), 1, 1),
    "to the host": (lambda x: x.cpu(), 1, 1),
    "from the host": (lambda x: x.copy_(torch.ones(4)), 1, 1),
    "nonzero": (lambda x: x.nonzero(), 1, 1),
    "mask": (lambda x: x[x > 0], 1, 1),
    "stream": (lambda x: torch.cuda.current_stream().synchronize(), 1, 1),
    "event": (lambda x: torch.cuda.current_stream().record_event().synchronize(), 1, 0),
    "device": (lambda x: torch.cuda.synchronize(), 1, 0),
    "to pageable memory": (lambda x: torch.empty(4).copy_(x, non_blocking=True), 1, 0),
    "to pinned memory": (lambda x: x.to("cpu", non_blocking=True), 0, 0),
    "from pinned memory": (lambda x: x.copy_(torch.ones(4).pin_memory(), non_blocking=True), 0, 0),
    "index": (lambda x: x[x.long()], 0, 0),
    "masked fill": (lambda x: x.__setitem__(x > 0, 2), 0, 0),
}


@pytest.mark.parametrize("name", WAITS)
def test_waits_are_counted_and_flagged_as_by_torch(name):
    (action, waits, flagged), x = WAITS[name], ones()
    assert count_waits(lambda: action(x)) == (waits, flagged)


def test_a_wait_on_autograds_thread_is_flagged():
    x, threads = ones().requires_grad_(), set()

    def hook(gradient):
        threads.add(threading.get_ident())
        gradient.sum().item()

    x.register_hook(hook)
    assert count_waits(lambda: x.sum().backward()) == (1, 1)
    assert threading.get_ident() not in threads
    with sync_debug_mode("error"), pytest.raises(RuntimeError, match="called a synchronizing CUDA operation"):
        x.sum().backward()


# Graphs


def test_a_replay_reads_and_writes_the_captured_tensors():
    x, total, graph = ones(), ones(), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        assert torch.cuda.is_current_stream_capturing()
        y = 2 * x
        total += y
    assert (y.tolist(), total.tolist()) == ([0] * 4, [1] * 4)
    for value in (3, 4):
        x.fill_(value)
        graph.replay()
    assert (y.tolist(), total.tolist()) == ([8] * 4, [15] * 4)


@pytest.mark.parametrize("name", [name for name, (_, waits, _) in WAITS.items() if waits])
def test_a_wait_under_capture_is_refused(name):
    x, graph = ones(), torch.cuda.CUDAGraph()
    with torch.cuda.stream(side_stream()):
        graph.capture_begin()
        with pytest.raises(RuntimeError, match="captur"):
            WAITS[name][0](x)
        with contextlib.suppress(RuntimeError):
            graph.capture_end()
        assert not torch.cuda.is_current_stream_capturing()


@pytest.mark.parametrize("mode", ["default", "error"])
def test_a_wait_spoils_the_capture_unless_torch_stops_it_first(mode):
    x, graph = ones(1), torch.cuda.CUDAGraph()
    ending = pytest.raises(RuntimeError, match="previous error") if mode == "default" else contextlib.nullcontext()
    with torch.cuda.stream(side_stream()):
        graph.capture_begin()
        with sync_debug_mode(mode), pytest.raises(RuntimeError):
            x.item()
        with ending:
            graph.capture_end()


def test_a_stream_that_waits_for_a_capture_joins_it():
    x, graph = ones(), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        with torch.cuda.stream(side := side_stream()):
            x += 1
        torch.cuda.current_stream().wait_stream(side)
    assert x.tolist() == [1] * 4
    graph.replay()
    assert x.tolist() == [2] * 4


def test_a_replay_is_checked_for_races_and_for_freed_inputs():
    x, graph = ones(), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        x.sum()
    x.zero_()
    with torch.cuda.stream(torch.cuda.Stream()), pytest.raises(RuntimeError):
        graph.replay()
    assert_one_fault("A wait is missing")
    del x
    with pytest.raises(RuntimeError):
        graph.replay()
    assert_one_fault("A graph replays aten::sum on a tensor that was freed")


def test_replays_train_as_eager_steps_do():
    def prepare():
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Dropout()).cuda()
        optimizer, x = torch.optim.AdamW(model.parameters(), capturable=True), torch.randn(8, 4, device="cuda")

        def step():
            optimizer.zero_grad()
            checkpoint(model, x, use_reentrant=False).square().sum().backward()
            optimizer.step()

        step()
        return model, step

    expected, step = prepare()
    step()
    step()
    model, step = prepare()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        step()
    graph.replay()
    graph.replay()
    torch.testing.assert_close(model.state_dict(), expected.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("lazy", [False, True])
def test_in_torch_2_14_reading_the_generator_under_capture_waits(monkeypatch, lazy):
    monkeypatch.delenv("SIMULATED_CUDA_LAZY_GENERATOR", raising=False)
    release = simulated_cuda.lazy_generator_state() if lazy else contextlib.nullcontext()
    with release, torch.cuda.graph(torch.cuda.CUDAGraph()):
        assert count_waits(torch.cuda.get_rng_state) == (lazy, lazy)
        assert count_waits(torch.cuda.get_rng_state) == (0, 0)


# Memory


@pytest.fixture
def no_garbage():
    """Free what earlier tests have left in cycles, so that the counts do not drop during this one."""
    gc.collect()


@pytest.mark.parametrize("api", [torch.cuda, torch.accelerator])
def test_memory_is_counted(no_garbage, api):
    torch.cuda.init()
    api.empty_cache()
    api.reset_peak_memory_stats()
    allocated, reserved = api.memory_allocated(), api.memory_reserved()
    small, large = ones(1), ones(MIB)
    del large
    assert api.memory_allocated(small.device) - allocated == 512
    assert api.max_memory_allocated() - allocated == api.memory_reserved() - reserved == 4 * MIB + 512
    api.empty_cache()
    assert api.memory_reserved() - reserved == 512


def test_peaks_are_kept_by_stream(no_garbage):
    torch.cuda.reset_peak_memory_stats()
    before = simulated_cuda.peak_by_stream()
    with torch.cuda.stream(side := torch.cuda.Stream()):
        ones(MIB)
    assert simulated_cuda.peak_by_stream() == before | {side.stream_id: before.get(side.stream_id, 0) + 4 * MIB}


def test_the_device_runs_out_of_memory(no_garbage, monkeypatch):
    torch.cuda.empty_cache()
    total = torch.cuda.memory_reserved() + 6 * MIB
    monkeypatch.setenv("SIMULATED_CUDA_MEMORY", str(total))
    held = ones(MIB)
    assert torch.cuda.mem_get_info() == torch.accelerator.get_memory_info() == (2 * MIB, total)
    with pytest.raises(torch.OutOfMemoryError):
        ones(MIB)
    del held
    with torch.cuda.stream(torch.cuda.Stream()):
        assert ones(MIB).sum() == MIB  # the other stream's cache is given up


@pytest.mark.parametrize("shared", [False, True])
def test_a_pool_stays_reserved_while_its_graphs_live(no_garbage, shared):
    pool = torch.cuda.graph_pool_handle() if shared else None
    graphs = [torch.cuda.CUDAGraph(), torch.cuda.CUDAGraph()]
    torch.cuda.empty_cache()
    allocated, reserved = torch.cuda.memory_allocated(), torch.cuda.memory_reserved()
    for graph in graphs:
        with torch.cuda.graph(graph, pool):
            ones(MIB)
    torch.cuda.empty_cache()
    assert torch.cuda.memory_allocated() == allocated
    assert torch.cuda.memory_reserved() - reserved == (4 if shared else 8) * MIB
    for graph in graphs:
        graph.reset()
    assert torch.cuda.memory_reserved() == reserved


def test_storages_are_copied_resized_and_saved(no_garbage, tmp_path):
    x = ones()
    torch.save(x, tmp_path / "x.pt")
    for twin in (copy.deepcopy(x), torch.load(tmp_path / "x.pt")):
        assert torch.equal(twin, x)
    before = torch.cuda.memory_allocated()
    x.untyped_storage().resize_(0)
    assert torch.cuda.memory_allocated() == before - 512
    x.untyped_storage().resize_(16)
    assert x.fill_(2).tolist() == [2] * 4


# Kernels


def test_the_device_has_a_generator_of_its_own():
    host_state, state = torch.get_rng_state(), torch.cuda.get_rng_state()
    first, second = nn.functional.dropout(ones(64)), nn.functional.dropout(ones(64))
    torch.cuda.set_rng_state(state)
    assert torch.equal(nn.functional.dropout(ones(64)), first)
    assert not torch.equal(first, second)
    assert torch.equal(torch.get_rng_state(), host_state)


@pytest.mark.parametrize("options", [{"fused": True}, {"foreach": True}, {"capturable": True}])
def test_adamw_agrees_with_the_cpu(options):
    expected = nn.Linear(4, 4)
    model = copy.deepcopy(expected).cuda()
    for module, extra in ((expected, {}), (model, options)):
        optimizer = torch.optim.AdamW(module.parameters(), **extra)
        module(torch.ones(4, device=module.weight.device)).square().sum().backward()
        optimizer.step()
    torch.testing.assert_close(model.weight.cpu(), expected.weight)


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_compiled_code_runs(backend):
    x = ones().requires_grad_()
    torch.compile(lambda x: (x * x).sum(), backend=backend, fullgraph=True)(x).backward()
    assert x.grad.tolist() == [2] * 4


@pytest.mark.parametrize("name", ["llama", "gpt2"])
def test_transformers_train_under_autocast_with_dropout(name):
    transformers = pytest.importorskip("transformers")
    sizes = {"vocab_size": 32, "hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1}
    config = transformers.AutoConfig.for_model(name, **sizes, num_attention_heads=2, attention_dropout=0.1)
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="sdpa").float().cuda()
    tokens = torch.randint(32, (2, 8), device="cuda")
    with torch.autocast("cuda", torch.bfloat16):
        first, second = model(tokens, labels=tokens), model(tokens, labels=tokens)
    first.loss.backward()
    assert first.logits.dtype == torch.bfloat16
    assert not torch.equal(first.logits, second.logits)
    assert all(parameter.grad.isfinite().all() for parameter in model.parameters())


# NCCL


def in_thread(action):
    """Start the action, and return its future. A thread that hangs does not keep pytest from ending."""
    future = Future()

    def work():
        try:
            future.set_result(action())
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=work, daemon=True).start()
    return future


def blocks(future):
    return not wait([future], 0.2).done


@pytest.fixture
def groups():
    """The two ranks of an NCCL group, both in this process, for cuda:0 and cuda:1."""
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two devices")
    store = dist.HashStore()
    pair = [dist.ProcessGroupNCCL(store, rank, 2, dist.ProcessGroupNCCL.Options()) for rank in range(2)]
    yield pair
    for group in pair:
        group.abort()


@pytest.fixture
def connected(groups):
    connecting = in_thread(lambda: groups[1].eager_connect_single_device(torch.device("cuda:1")))
    groups[0].eager_connect_single_device(torch.device("cuda:0"))
    connecting.result(10)
    return groups


@pytest.mark.parametrize("waits", [False, True])
def test_a_received_tensor_may_be_used_after_a_wait(connected, waits):
    target, before = torch.zeros(4, dtype=torch.float32, device="cuda:1"), simulated_cuda.waits()
    work = connected[1].recv([target], 0, 0)
    connected[0].send([ones()], 1, 0)
    if waits:
        work.wait()
        assert simulated_cuda.waits() == before
        assert target.tolist() == [1] * 4
    else:
        with pytest.raises(RuntimeError, match="memory that ncclRecv"):
            target.sum()
        assert_one_fault("A wait is missing")


@pytest.mark.parametrize("call", ["send", "recv"])
@pytest.mark.parametrize("release", ["peer", "abort"])
def test_the_host_hangs_when_it_waits_for_an_unmatched_transfer(connected, call, release):
    work = getattr(connected[0], call)([ones()], 1, 0)
    work.wait()
    waiting = in_thread(lambda: ones(1).item())
    assert blocks(waiting)
    assert not work.is_completed()
    if release == "abort":
        connected[0].abort()
    else:
        getattr(connected[1], "recv" if call == "send" else "send")([ones(device="cuda:1")], 0, 0)
    assert waiting.result(10) == 1


@pytest.mark.parametrize("release", ["peer", "abort"])
def test_shutdown_hangs_on_an_unmatched_send(connected, release):
    connected[0].send([ones()], 1, 0)
    closing = in_thread(connected[0].shutdown)
    assert blocks(closing)
    if release == "abort":
        connected[0].abort()
    else:
        connected[1].recv([ones(device="cuda:1")], 0, 0)
    closing.result(10)
    with pytest.raises(dist.DistBackendError, match="aborted"):
        connected[0].send([ones()], 1, 0)


@pytest.mark.parametrize("rank", [0, 1])
def test_a_first_transfer_blocks_until_the_peer_comes_or_the_group_is_aborted(groups, rank):
    sending = in_thread(lambda: groups[rank].send([ones(device=f"cuda:{rank}")], 1 - rank, 0))
    assert blocks(sending)
    groups[rank].abort()
    assert isinstance(sending.exception(10), dist.DistBackendError)


def test_two_ranks_that_both_send_first_hang(connected):
    works = [group.send([ones(device=f"cuda:{rank}")], 1 - rank, 0) for rank, group in enumerate(connected)]
    with pytest.raises(dist.DistBackendError, match="timing out"):
        works[0].wait(datetime.timedelta(seconds=1))
    assert "NCCL hangs: rank 0 sends 16 bytes, while rank 1 sends 16." in take_faults()


def test_two_ranks_may_not_share_a_device(groups):
    connecting = [in_thread(lambda group=group: group.eager_connect_single_device("cuda:0")) for group in groups]
    assert all("Duplicate GPU" in str(future.exception(10)) for future in connecting)


@pytest.mark.parametrize("eager", [False, True])
def test_a_job_passes_a_tensor_around_and_its_communicators_are_counted(tmp_path, eager):
    source = f"""
        import os, simulated_cuda, torch, torch.distributed as dist
        os.environ["NCCL_HOSTID"] = os.environ["RANK"]
        dist.init_process_group("nccl", device_id=torch.device("cuda:0") if {eager} else None)
        rank, x = dist.get_rank(), torch.zeros(1, device="cuda")
        if rank > 0:
            dist.recv(x, rank - 1)
        x += 1
        dist.send(x, (rank + 1) % 3)
        if rank == 0:
            dist.recv(x, 2)
        (group,) = simulated_cuda.nccl_groups()
        print(f"{{rank}}: {{x.item()}} {{[communicator.ranks for communicator in group.communicators]}}")
        dist.destroy_process_group()
        """
    output = job(write(tmp_path, source), 3, timeout=60)
    assert "0: 3.0" in output
    assert ("1: 2.0 [(0, 1, 2)]" if eager else "1: 2.0 [(0, 1), (1, 2)]") in output

"""NCCL's path, in real processes. With too few GPUs, NCCL is told that each rank is on a host of its own."""

import json
import sys
import textwrap

import forks
import lost_workers
import pytest
import simulated_cuda
from gpu_jobs import START, over_nccl
from oracle import SCHEDULES
from processes import TESTS, environment, free_port, write

pytestmark = pytest.mark.timeout(400)
simulated = pytest.mark.skipif(not simulated_cuda.is_active(), reason="only the simulated device can tell")


@pytest.mark.parametrize("ranks", [2, 4])
def test_the_hard_cases(tmp_path, ranks):
    source = f"""
        import runpy
        runpy.run_path({str(TESTS / "helpers/all_cases.py")!r})
        """
    over_nccl(tmp_path, ranks, source, "cuda", "zb_v")


@pytest.mark.parametrize(
    ("ranks", "options"), [(4, {}), (2, {"recompute": "offload"}), (2, {"cuda_graphs": True})], ids=str
)
def test_every_schedule(tmp_path, ranks, options):
    source = f"""
        from graph_cases import eager_stages, follow, steps
        from stagewise.runtime.autograd import offload
        offload.SMALLEST = 0
        for schedule in {SCHEDULES}:
            layers, batches = mlp(), steps()
            with make(layers, schedule, **{options}) as pipe:
                follow(pipe, layers, batches)
                assert not eager_stages(pipe)
                transport = pipe.transport
        print("finished on " + transport, flush=True)
        """
    over_nccl(tmp_path, ranks, source)


def test_replicas_and_slices(tmp_path):
    source = """
        import grids
        for shard in grids.SHARDS:
            grids.tied_and_clipped(functools.partial(make, schedule="zb_v", replicas=2, shard=shard))
        grids.small_llama(functools.partial(make, schedule="zb_v", replicas=2, shard="parameters", tensor_parallel=2))
        with make(mlp(), replicas=2) as pipe:
            finished(pipe)
        """
    over_nccl(tmp_path, 4, source)


def test_each_collective(tmp_path):
    source = """
        import collectives
        with make(mlp(), replicas=3) as pipe:
            context = pipe._launch._worker._rank.context
            collectives.check_all(context.dp_collectives, context.device)
            finished(pipe)
        """
    over_nccl(tmp_path, 3, source)


def test_random_layouts_with_checkpoints_and_faults(tmp_path):
    source = """
        import random_layouts
        on_gpus = functools.partial(pipeline, launch="torchrun", device="cuda")
        assert random_layouts.train(102, on_gpus, sys.argv[1], workers=(4,), layouts=6)
        with make(mlp()) as pipe:
            finished(pipe)
        """
    over_nccl(tmp_path, 4, source, tmp_path / "checkpoint")


def test_a_language_model_with_graphs_and_few_waits(tmp_path):
    source = """
        import language_models
        from graph_cases import eager_stages
        from grids import adam
        from waits import waits_in
        model, counts = language_models.build("gpt2"), set()
        for schedule, microbatches in [("1f1b", 2), ("zb_v", 8)]:
            options = {"loss_fn": None, "optimizer": adam, "microbatches": microbatches, "cuda_graphs": True}
            with make(model, schedule, **options) as pipe:
                for _ in range(3):
                    language_models.assert_matches_unsplit(pipe, model, language_models.batch())
                assert not eager_stages(pipe)
                pipe.optimizer_step()
                counts.add(waits_in(lambda: pipe.train_step(**language_models.batch())))
                if microbatches == 8:
                    assert max(counts) <= 3, counts
                    finished(pipe)
        """
    over_nccl(tmp_path, 2, source)


def test_a_default_device_of_cuda(tmp_path):
    source = """
        import language_models
        from grids import adam
        model, arguments = language_models.build("llama"), language_models.batch()
        torch.set_default_device("cuda")
        for options in ({}, {"tensor_parallel": 2}, {"replicas": 2, "shard": "parameters"}, {"cuda_graphs": True}):
            with make(model, "auto", loss_fn=None, optimizer=adam, **options) as pipe:
                for _ in range(3):
                    pipe.train_step(**arguments)
                pipe.verify(**arguments)
                pipe.generate(arguments["input_ids"][:, :4], max_new_tokens=2)
                pipe.save(sys.argv[1])
                pipe.load(sys.argv[1])
                transport = pipe.transport
        print("finished on " + transport, flush=True)
        """
    over_nccl(tmp_path, 2, source, tmp_path / "checkpoint")


@simulated
def test_one_communicator_for_each_axis_is_made_at_start_up_and_aborted_at_the_end(tmp_path):
    source = """
        import simulated_cuda
        with make(mlp(), replicas=2) as pipe:
            pipe.verify(rows()[0], target=rows()[1])
            everyone, replicas = simulated_cuda.nccl_groups()
            finished(pipe)
        assert [communicator.ranks for communicator in everyone.communicators] == [(0, 1, 2, 3)]
        assert [communicator.ranks for communicator in replicas.communicators] == [(0, 1)]
        assert everyone.sends and not everyone.collectives and replicas.collectives and not replicas.sends
        assert everyone.endings == replicas.endings == ["abort"]
        """
    over_nccl(tmp_path, 4, source)


@simulated
def test_what_is_received_lies_in_the_compute_streams_memory(tmp_path):
    source = """
        import simulated_cuda
        with make(mlp(), "auto") as pipe:
            pipe.verify(rows()[0], target=rows()[1])
            assert list(simulated_cuda.peak_by_stream()) == [0]
            finished(pipe)
        """
    over_nccl(tmp_path, 2, source)


def test_the_link_is_timed_with_enough_bytes_to_fill_it(tmp_path):
    source = """
        from stagewise.runtime.surveying import calibration
        sizes, round_trip = [], calibration._round_trip
        calibration._round_trip = lambda *arguments: sizes.append(4 * arguments[2]) or round_trip(*arguments)
        layers = [torch.nn.Embedding(2**20, 16, dtype=torch.float32), lambda x: x.double(), torch.nn.Linear(16, 16)]
        with make(layers) as pipe:
            pipe.forward_backward(torch.arange(8), target=torch.ones(8, 16))
            assert max(sizes) == 64 * 2**20
            finished(pipe)
        """
    over_nccl(tmp_path, 2, source)


def survivor_of(folder, fault, seconds=100):
    """Run two ranks with no launcher that would end one for the other, and return what each has found, if anything.

    `fault` runs in each process before its second step.
    """
    source = """
        import json, time
        import stagewise as sw
        x, y = rows(8, 2**10)
        pipe = make(mlp(2, 2**10), microbatches=2, timeout=8)
        pipe.forward_backward(x, target=y)
        assert pipe.transport == "nccl"
        FAULT
        try:
            pipe.forward_backward(x, target=y)
        except sw.RankError as error:
            with open(f"{sys.argv[1]}/{RANK}.json", "w") as file:
                json.dump([error.rank, str(error)], file)
        pipe.close()
        os._exit(0)
        """
    script = write(folder, START + textwrap.dedent(source).replace("FAULT", textwrap.dedent(fault)))
    job = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port()), "WORLD_SIZE": "2"}
    command = [sys.executable, script, folder]
    processes = [forks.start(command, environment(**job, RANK=str(rank), LOCAL_RANK=str(rank))) for rank in range(2)]
    try:
        assert processes[0].wait(seconds) == 0
    finally:
        for process in processes:
            process.kill()
            process.wait()
    return {int(file.stem): json.loads(file.read_text()) for file in folder.glob("*.json")}


def test_a_rank_that_is_killed_is_named_and_nccl_does_not_wait_for_it(tmp_path):
    fault = """
        from stagewise.runtime.engine.stage import StageRun
        if RANK == 1:
            StageRun.forward = lambda *_: os.kill(os.getpid(), 9)
        """
    assert survivor_of(tmp_path, fault)[0][0] == 1


@pytest.mark.parametrize(("options", "signal", "message"), lost_workers.CASES, ids=str)
def test_no_worker_waits_for_ever_in_a_collective(tmp_path, options, signal, message):
    assert message in lost_workers.error_of_the_first(tmp_path, options | {"device": "cuda"}, signal)


def test_a_host_that_waits_for_a_transfer_of_a_stopped_rank_is_woken(tmp_path):
    """Rank 1 sends the header of its last gradient but not the tensor, so rank 0 waits for its GPU."""
    fault = """
        from stagewise.transport.wire import Wire
        gradients, post_sends = [], Wire.post_sends

        def stop_after_the_header(wire, peer, parts):
            gradients.extend(part for part in parts if part.is_cuda)
            if len(gradients) == 2:
                wire.wait(peer, post_sends(wire, peer, [part for part in parts if part.is_cpu]))
                os.kill(os.getpid(), 19)
            return post_sends(wire, peer, parts)

        if RANK == 1:
            Wire.post_sends = stop_after_the_header
        """
    rank, message = survivor_of(tmp_path, fault)[0]
    assert rank == 1 and "silent" in message


@simulated
def test_replicas_and_slices_wait_for_the_device_no_more_often_with_more_microbatches(tmp_path):
    source = """
        import language_models
        from grids import adam
        from waits import waits_in
        model, arguments = language_models.build("llama", tie_word_embeddings=True), language_models.batch(16)
        layouts = [{"replicas": 2, "shard": shard} for shard in (None, "gradients", "parameters")]
        for layout in [*layouts, {"tensor_parallel": 2}]:
            counts = set()
            for schedule, microbatches in [("1f1b", 2), ("zb_v", 4)]:
                with make(model, schedule, loss_fn=None, optimizer=adam, microbatches=microbatches, **layout) as pipe:
                    for _ in range(2):
                        pipe.train_step(**arguments)
                    counts.add(waits_in(lambda: pipe.train_step(**arguments)))
                    transport = pipe.transport
            assert max(counts) <= 4, (layout, counts)  # the loss, the norm, NCCL's transfers, and the replicas' buffers
        print("finished on " + transport, flush=True)
        """
    over_nccl(tmp_path, 4, source)


def test_expert_parallelism(tmp_path):
    source = """
        import mixtures
        for family in ("mixtral", "deepseek_v3"):
            mixtures.transformers_mixture(make, family)
        mixtures.own_layers_train(make, schedule="zb_v", replicas=4, expert_parallel=2, shard="optimizer")
        mixtures.failures_are_named(make)
        with make(mlp()) as pipe:
            finished(pipe)
        """
    over_nccl(tmp_path, 4, source)

"""Data parallelism, tensor parallelism and asynchronous schedules, in real processes."""

import lost_workers
import pytest
from processes import job, write

START = """
    import copy, functools, os
    import grids, pytest, torch, torch.distributed as dist
    import stagewise as sw
    from cases import language_model, token_loss
    from oracle import assert_matches, assert_same, gradients_of, mlp, pipeline, plain, rows
    torch.manual_seed(0)
    torch.set_default_dtype(torch.float64)
    process, make = int(os.environ["RANK"]), functools.partial(pipeline, launch="torchrun")
"""


def check(tmp_path, processes, source, **variables):
    script = write(tmp_path, f"{START}{source}\n    print('finished', flush=True)")
    assert job(script, processes, tmp_path, timeout=280, **variables).count("finished") == processes


@pytest.mark.timeout(300)
@pytest.mark.parametrize("transport", ["auto", "gloo"])
def test_two_ranks_by_two_replicas_or_tensor_parallel_ranks(tmp_path, transport):
    source = """
    for shard in grids.SHARDS:
        grids.tied_and_clipped(functools.partial(make, schedule="zb_v", replicas=2, shard=shard))
    grids.small_llama(functools.partial(make, tensor_parallel=2))
    """
    check(tmp_path, 4, source, STAGEWISE_TRANSPORT=transport)


@pytest.mark.timeout(300)
def test_two_by_two_by_two(tmp_path):
    source = """
    grids.small_llama(functools.partial(make, schedule="zb_v", replicas=2, shard="parameters", tensor_parallel=2))
    """
    check(tmp_path, 8, source)


@pytest.mark.timeout(300)
def test_who_passes_what(tmp_path):
    source = """
    model, (x, y) = plain(layers := language_model(tied=True)), grids.padded(7)
    for data, shard in (("first", None), ("replica", "parameters"), ("ends", "gradients")):
        with make(layers, ranks=None, replicas=2, shard=shard, data=data, loss_fn=token_loss) as pipe:
            assert pipe.replica == process % 2
            for cut in (0, 2, 7):  # the first replica has no rows, few, and all
                local = slice(cut, None) if pipe.replica else slice(cut)
                args, kwargs = {
                    "first": ([x], {"target": y}) if process == 0 else ([], {}),
                    "replica": ([x[local]], {"target": y[local]}),
                    "ends": ([x[local]], {}) if process < 2 else ([], {"target": y[local]}),
                }[data]
                assert_matches(pipe, model, token_loss(model(x), y), *args, **kwargs)
            pipe.verify(*args, **kwargs)
            local = slice(None) if data == "first" else slice(2, None) if pipe.replica else slice(2)
            torch.testing.assert_close(pipe(x[local]), model(x[local]))
            pipe.zero_grad()
            step = pipe.forward(x[local])
            assert (step.output is None) == (data == "ends" and process < 2)
            if step.output is not None:
                step.output.square().mean().backward()
            step.backward()
            assert_same(pipe.gradients(), gradients_of(model, model(x).square().mean()))

    with make(layers, replicas=2, data="replica", loss_fn=token_loss) as pipe:
        with pytest.raises(sw.ConfigError, match="Pass the same to all processes of a replica"):
            pipe.forward_backward(x[process:], target=y[process:])
        with pytest.raises(sw.ConfigError, match="no replica has any rows"):
            pipe.forward_backward()
        steps = [pipe.forward(x), pipe.forward(x)]
        with pytest.raises(sw.ConfigError, match="disagree on whose backward this is"):
            steps[process // 2].backward()
        total = torch.tensor(float(process))
        dist.all_reduce(total, group=pipe.mesh.get_group("dp"))
        assert (total, pipe.mesh["pp"].get_local_rank()) == ((1, 5)[process // 2], process // 2)
    with pytest.raises(sw.ConfigError, match="ranks=2 x replicas=3 x tensor_parallel=1, but the job has 4"):
        make(layers, replicas=3)

    members = [[3, 0], [2, 1]][process in (1, 2)]
    with make(layers, processes=members, loss_fn=token_loss) as pipe:
        assert_matches(pipe, model, token_loss(model(x), y), x, target=y)
        with pytest.raises(sw.RankError, match="index out of range") as caught:
            pipe.forward_backward(x + 99, target=y)
        assert caught.value.rank == members[0]

    model = grids.llama()
    with make(model, replicas=2, shard="parameters", data="replica", loss_fn=None) as pipe:
        options = {"max_new_tokens": 2 + 3 * pipe.replica, "do_sample": False}
        prompt = x[pipe.replica][None]
        assert torch.equal(pipe.generate(prompt, **options), model.generate(prompt, **options))
        generated = pipe.generate(*[prompt] * pipe.replica, **options)  # the first replica passes nothing
        assert torch.equal(generated, model.generate(prompt, **options)) if pipe.replica else generated is None

    in_place = copy.deepcopy(model := plain(layers))
    with make(in_place, replicas=2, copy=False, loss_fn=token_loss) as pipe:
        pipe.forward_backward(x, target=y)
        expected = gradients_of(model, token_loss(model(x), y))
        gradients = {name: p.grad for name, p in in_place.named_parameters() if p.grad is not None}
        assert "0.weight" in gradients
        assert_same(gradients, {name: expected[name] for name in gradients})
    """
    check(tmp_path, 4, source)


@pytest.mark.timeout(300)
def test_asynchronous_runs_are_the_same_to_the_bit_however_the_timing_falls(tmp_path):
    source = """
    import time
    from rules import OPTIMIZERS

    def dawdle(x):
        time.sleep(os.urandom(1)[0] / 1e5)
        return x

    batches, layers = [rows() for _ in range(3)], [*mlp(2), dawdle, torch.nn.Dropout(0.2), *mlp(2), dawdle, *mlp(1)]
    for turn, (name, optimizer) in enumerate(OPTIMIZERS.items()):
        options = {"optimizer": optimizer, "seed": 1, "ranks": 4 // (1 + turn % 2), "replicas": 1 + turn % 2}
        states = []
        for launch in ("torchrun", "inline")[: 1 + (process == turn % 4)]:
            os.environ["STAGEWISE_TRANSPORT"] = ("auto", "gloo")[turn > 2]
            with pipeline(layers, name, launch=launch, **options) as pipe:
                for x, y in batches:
                    pipe.train_step(x, target=y)
                states.append(pipe.state_dict())
        assert_same(states[0], states[-1], exact=True)
    """
    check(tmp_path, 4, source)


@pytest.mark.parametrize("transport", ["auto", "gloo"])
@pytest.mark.parametrize(("options", "signal", "message"), lost_workers.CASES, ids=str)
def test_no_worker_waits_for_ever_in_a_collective(tmp_path, transport, options, signal, message):
    assert message in lost_workers.error_of_the_first(tmp_path, options, signal, STAGEWISE_TRANSPORT=transport)


@pytest.mark.timeout(300)
@pytest.mark.parametrize("transport", ["auto", "gloo"])
def test_expert_parallelism(tmp_path, transport):
    source = """
    import mixtures
    for family in ("mixtral", "deepseek_v3"):
        mixtures.transformers_mixture(make, family)
    mixtures.own_layers_train(make, ranks=1, replicas=4, expert_parallel=2, shard="parameters")
    mixtures.failures_are_named(make)

    # The replicas generate for different numbers of steps, or not at all.
    model, replica = mixtures.language_model("mixtral", output_router_logits=False).eval(), process % 2
    with make(model, loss_fn=None, replicas=2, expert_parallel=2, data="replica") as pipe:
        ids = mixtures.text(4 + replica)["input_ids"]
        settings = {"max_new_tokens": 2 + 5 * replica, "do_sample": False}
        assert torch.equal(pipe.generate(ids, **settings), model.generate(ids, **settings))
        if replica:
            assert torch.equal(pipe.generate(ids, **settings), model.generate(ids, **settings))
        else:
            assert pipe.generate() is None
    """
    check(tmp_path, 4, source, STAGEWISE_TRANSPORT=transport)

"""`ema=` and `averaged()`, against an average that a plain loop keeps."""

import copy
import math
import os
import signal

import pytest
import torch
import transformers as hf
from cases import token_loss, tokens
from grids import adam, llama
from loops import SLICED, Block, Loop, batch, on_grids, tied_model
from oracle import assert_same, mlp, pipeline, plain, rows, sgd
from processes import job, write
from torch import nn

import stagewise as sw

DECAY = 0.75


class Averaging(Loop):
    def __init__(self, model=None, **options):
        super().__init__(model, **{"optimizer": sgd, "ema": DECAY} | options)
        self.restart()

    def restart(self):
        self.average = copy.deepcopy(self.model)

    def step(self, x, y):
        super().step(x, y)
        for average, weight in zip(self.average.parameters(), self.model.parameters(), strict=True):
            average.data = DECAY * average.data + (1 - DECAY) * weight.data

    def check(self, pipe):
        """The outputs also show the copies that `state_dict` does not read: those of ties and of other replicas."""
        (x, y), before = batch(), pipe.state_dict()
        with pipe.averaged():
            assert pipe.eval_step(x, target=y) == pytest.approx(token_loss(self.average(x), y).item(), rel=1e-9)
            assert_same({"output": pipe(x)}, {"output": self.average(x)})
            assert_same(pipe.state_dict(), self.average.state_dict())
        assert_same(pipe.state_dict(), before, exact=True)
        assert_same({"output": pipe(x)}, {"output": self.model(x)})
        self.assert_same_weights(pipe)


class Whole(torch.optim.SGD):
    """ZeRO cannot divide its parameters."""


def follows_and_resumes(grid, folder, **options):
    loop = Averaging(**options)
    with loop.pipeline(**grid) as pipe:
        loop.check(pipe)
        loop.train_with(pipe)
        loop.check(pipe)
        loop.train_with(pipe, 1)
        pipe.save(folder)
    with loop.pipeline(replicas=2, shard="gradients", schedule="auto") as pipe:
        pipe.load(folder)
        loop.check(pipe)
        loop.train_with(pipe)
        loop.check(pipe)


@on_grids
def test_on_each_grid_and_resumed_under_another(grid, tmp_path):
    follows_and_resumes(grid, tmp_path)


@pytest.mark.parametrize("shard", ["optimizer", "parameters"])
def test_with_whole_parameters_and_several_optimizers(shard, tmp_path):
    follows_and_resumes({"replicas": 2, "shard": shard}, tmp_path, optimizer=lambda p: [Whole(p[:4], 0.1), sgd(p[4:])])


def test_with_tensor_parallelism(tmp_path):
    follows_and_resumes(SLICED | {"replicas": 2, "shard": "parameters"}, tmp_path)


class Backwards(nn.Module):
    """It calls its blocks in another order than it lists them, so the first batch moves them between ranks."""

    def __init__(self):
        super().__init__()
        self.embedding, self.head = nn.Embedding(11, 6), nn.Linear(6, 11)
        self.blocks = nn.ModuleList(Block() for _ in range(4))

    def forward(self, x):
        x = self.embedding(x)
        for block in reversed(self.blocks):
            x = block(x)
        return self.head(x)


@pytest.mark.parametrize("grid", [{}, {"replicas": 2, "shard": "parameters"}], ids=["plain", "zero"])
def test_a_new_plan_within_the_block_moves_the_live_weights_too(grid, tmp_path):
    loop = Averaging(Backwards())
    with loop.pipeline() as pipe:
        loop.train_with(pipe)
        pipe.save(tmp_path)
    with loop.pipeline(**grid) as pipe:
        pipe.load(tmp_path)
        first = pipe.plan.holders
        loop.check(pipe)
        assert pipe.plan.holders["blocks.0.up.weight"] != first["blocks.0.up.weight"]
        loop.train_with(pipe)
        loop.check(pipe)


@pytest.mark.parametrize("shard", [None, "parameters"])
def test_freezing_and_unfreezing(shard):
    model = tied_model()
    model[1].requires_grad_(False)
    loop = Averaging(model)
    with loop.pipeline(replicas=2, shard=shard) as pipe:
        loop.train_with(pipe)
        loop.check(pipe)
        for each in (loop.original, loop.model):
            each[1].requires_grad_(True)
            each[0].requires_grad_(False)
        loop.train_with(pipe)
        loop.check(pipe)


def test_skipped_failed_and_trial_steps_leave_it_alone():
    def fail(*_):
        raise RuntimeError("after the step")

    def arm(modules, optimizer):
        if "0" in modules:  # the other rank has updated its average when this one fails
            optimizer.handle = optimizer.register_step_post_hook(fail)

    loop, (x, y) = Averaging(), batch()
    with loop.pipeline(loss_scale=sw.LossScale(4.0)) as pipe:
        pipe.on_ranks(arm)
        with pytest.raises(sw.RankError, match="after the step"):
            pipe.train_step(x, target=y)
        pipe.on_ranks(lambda modules, optimizer: "0" in modules and optimizer.handle.remove())
        loop.train_with(pipe)
        pipe.forward_backward(x, target=y)
        pipe.on_ranks(lambda modules, _: [p.grad.fill_(math.inf) for p in modules.parameters() if p.grad is not None])
        assert pipe.optimizer_step().skipped
        pipe.profile(x, target=y)
        pipe.verify(x, target=y)
        loop.check(pipe)


def test_loading_weights_begins_it_anew_unless_they_come_with_one(tmp_path):
    loop = Averaging()
    with loop.pipeline() as pipe, loop.pipeline(ema=None) as without:
        for _ in range(2):  # before the first step, and after some
            loop.model.load_state_dict(tied_model().state_dict())
            pipe.load_state_dict(loop.model.state_dict())
            loop.restart()
            loop.train_with(pipe)
            loop.check(pipe)
        pipe.save(tmp_path / "with")
        with pytest.warns(UserWarning, match="Give it ema="):
            without.load(tmp_path / "with")
        without.save(tmp_path / "without")
        pipe.load_state_dict(tied_model().state_dict())
        pipe.load(tmp_path / "with", model_only=True)
        loop.check(pipe)
        pipe.load(tmp_path / "without")
        loop.restart()
        loop.train_with(pipe)
        loop.check(pipe)


def test_the_block_refuses_training_and_survives_exceptions(tmp_path):
    loop, (x, y) = Averaging(Backwards()), batch()
    with loop.pipeline(replicas=2, shard="optimizer") as pipe:
        loop.train_with(pipe)
        pipe.save(tmp_path)
        state, paused = pipe.state_dict(), pipe.forward(x)
        batch_calls = pipe.train_step, pipe.forward_backward, pipe.verify, pipe.profile
        calls = [
            *(lambda call=call: call(x, target=y) for call in batch_calls),
            *(pipe.optimizer_step, paused.backward, lambda: pipe.forward(x), lambda: pipe.run(print, [x])),
            *(lambda: pipe.save(tmp_path), lambda: pipe.load(tmp_path), lambda: pipe.load_state_dict(state)),
            lambda: pipe.fit([(x, y)]),
        ]
        with pytest.raises(KeyError), pipe.averaged():
            with pipe.averaged():
                for call in calls:
                    with pytest.raises(sw.ConfigError, match="outside the block"):
                        call()
            seen = pipe.on_ranks(lambda modules, _: {name: p.clone() for name, p in modules.named_parameters()})
            assert_same(seen[-1], {name: loop.average.get_parameter(name) for name in seen[-1]})
            pipe.on_ranks(lambda modules, _: [p.data.zero_() for p in modules.parameters()])
            raise KeyError
        assert_same(pipe.state_dict(), state, exact=True)
        loop.train_with(pipe)
        loop.check(pipe)


def test_closing_within_the_block_gives_the_callers_model_its_weights_back():
    loop = Averaging()
    with loop.pipeline(copy=False) as pipe:
        loop.train_with(pipe)
        with pipe.averaged():
            assert_same(loop.original.state_dict(), loop.average.state_dict())
            pipe.close()
    assert_same(loop.original.state_dict(), loop.model.state_dict())


def test_generate_run_and_save_pretrained(tmp_path):
    model, ids = llama(), tokens(4, 5)
    with pipeline(model, loss_fn=None, optimizer=lambda p: torch.optim.SGD(p, lr=5), ema=0.9) as pipe:
        average = copy.deepcopy(model).eval()
        pipe.train_step(input_ids=ids, labels=ids)
        live, options = pipe.state_dict(), {"max_new_tokens": 4, "do_sample": False}
        for name, parameter in average.named_parameters():
            parameter.data.lerp_(live[name], 1 - 0.9)
        with pipe.averaged():
            generated = pipe.generate(ids, **options)
            (logits,) = pipe.run(lambda model, x, _: (None, model(x).logits), [ids], backward=False).values
            pipe.save_pretrained(tmp_path)
        assert not torch.equal(generated, pipe.generate(ids, **options))
    assert torch.equal(generated, average.generate(ids, **options))
    torch.testing.assert_close(logits, average(ids).logits)
    assert_same(hf.LlamaForCausalLM.from_pretrained(tmp_path).state_dict(), average.state_dict(), exact=True)


def test_the_average_of_16_bit_weights_moves_and_is_saved_in_32(tmp_path):
    """Each update is 0.001 of the distance to the weight, which is far below bfloat16's resolution at 1."""

    def halve(modules, _):
        for parameter in modules.parameters():
            parameter.data.fill_(0.5)

    model, (x, y) = plain(mlp(2)).bfloat16(), (tensor.bfloat16() for tensor in rows())
    for parameter in model.parameters():
        nn.init.ones_(parameter)
    with pipeline(model, optimizer=lambda p: torch.optim.SGD(p, lr=0), ema=0.999) as pipe:
        pipe.train_step(x, target=y)
        pipe.on_ranks(halve)
        for _ in range(16):
            pipe.optimizer_step()
            pipe.save(tmp_path)
            pipe.load(tmp_path)
        with pipe.averaged():
            expected = torch.tensor(0.5 + 0.5 * 0.999**16).bfloat16()
            assert expected < 1 and all((value == expected).all() for value in pipe.state_dict().values())


def test_minus_infinity_stays():
    model = nn.Sequential(*tied_model()[:-1], nn.Linear(6, 12))
    model[-1].bias.data[11] = -math.inf
    loop = Averaging(model)
    with loop.pipeline() as pipe:
        loop.train_with(pipe)
        loop.check(pipe)


def test_an_asynchronous_schedule_averages_after_each_update():
    class Recording(torch.optim.SGD):
        def step(self):
            for weight in self.param_groups[0]["params"]:
                self.state[weight].setdefault("average", weight.data.clone())
            super().step()
            for weight in self.param_groups[0]["params"]:
                self.state[weight]["average"].mul_(DECAY).add_(weight.data, alpha=1 - DECAY)

    def recorded(modules, optimizer):
        return {name: optimizer.state[weight]["average"] for name, weight in modules.named_parameters()}

    with pipeline(mlp(4), "pipedream", optimizer=lambda p: Recording(p, lr=0.1), ema=DECAY) as pipe:
        for x, y in (rows(), rows()):
            pipe.train_step(x, target=y)
        with pipe.averaged():
            state = pipe.state_dict()
        first, second = pipe.on_ranks(recorded)
        assert_same(state, first | second)


@pytest.mark.parametrize(("dtype", "ratio"), [(torch.float64, 1), (torch.bfloat16, 2)])
def test_plans_count_its_memory(dtype, ratio):
    model, (x, y) = plain(mlp(2, 64)).to(dtype), (tensor.to(dtype) for tensor in rows(8, 64))
    options = {"optimizer": torch.optim.SGD, "ema": 0.9, "loss_fn": nn.MSELoss()}
    with pipeline(model, **options) as pipe:
        measured = pipe.profile(x, target=y).measured
        for step in (
            measured,
            pipe.plan.predicted,
            sw.make_plan(model, (x, y), ranks=2, hardware="H100", **options).predicted,
        ):
            assert [memory.optimizer for memory in step.memory] == [ratio * dtype.itemsize * 65 * 64] * 2


def test_bad_input():
    for ema in (0, 1, True, "0.9", math.nan):
        with pytest.raises(sw.ConfigError, match="not a decay"):
            pipeline(mlp(2), optimizer=adam, ema=ema)
    with pytest.raises(sw.ConfigError, match="ema needs an optimizer"):
        pipeline(mlp(2), ema=0.9)
    with (
        pipeline(mlp(2), optimizer=adam) as pipe,
        pytest.raises(sw.ConfigError, match="Give the pipeline ema"),
        pipe.averaged(),
    ):
        pass
    layers = mlp(2)
    layers[0].table = nn.Parameter(torch.eye(3).to_sparse())
    with pytest.raises(sw.ConfigError, match=r"sparse 0\.table"):
        pipeline(layers, optimizer=sgd, ema=0.9)


def test_fit_restarts_with_it_after_losing_a_worker_within_the_block(tmp_path):
    def on_step(report):
        if report.step == 3 and victims:
            with pipe.averaged():
                os.kill(victims.pop(), signal.SIGKILL)
                pipe.state_dict()

    loop, data = Averaging(), [batch() for _ in range(4)]
    for x, y in data:
        loop.step(x, y)
    with loop.pipeline(launch="local") as pipe:
        victims = pipe.on_ranks(lambda *_: os.getpid())[1:]
        with pytest.warns(UserWarning, match="Starting again"):
            assert pipe.fit(data, checkpoints=tmp_path, save_every=2, on_step=on_step).restarts == 1
        loop.check(pipe)
    with loop.pipeline(ema=0.5) as pipe, pytest.raises(sw.ConfigError, match=r"ema was 0\.75 and is 0\.5"):
        pipe.fit(data, epochs=2, checkpoints=tmp_path)


@pytest.mark.timeout(200)
def test_in_a_job_that_trains_in_place(tmp_path):
    source = """
    import os, pytest, torch, stagewise as sw
    from loops import Loop, batch
    from oracle import assert_same, sgd
    torch.manual_seed(0)
    torch.set_default_dtype(torch.float64)
    loop, (x, _) = Loop(optimizer=sgd, lr_scheduler=torch.optim.lr_scheduler.ReduceLROnPlateau), batch()
    first = {name: value.clone() for name, value in loop.model.state_dict().items()}
    with loop.pipeline(launch="torchrun", copy=False, ema=0.5) as pipe:
        loop.train_with(pipe, 1)
        with pytest.raises(sw.ConfigError, match="the scheduler's metric"):
            pipe.scheduler_step(int(os.environ["RANK"]))
        with pytest.raises(KeyError), pipe.averaged():
            output = pipe(x)
            raise KeyError
        loop.assert_same_weights(pipe)
    loop.model.load_state_dict({name: (value + first[name]) / 2 for name, value in loop.model.state_dict().items()})
    assert_same({"output": output}, {"output": loop.model(x)})
    print("finished", flush=True)
    """
    assert job(write(tmp_path, source), 2, tmp_path, timeout=180).count("finished") == 2

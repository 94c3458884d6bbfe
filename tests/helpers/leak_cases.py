"""Pipelines under each option, for the search for leaks. A case returns its pipeline and one round of calls."""

import contextlib
import functools
import gc

import losses
import torch
import torch.nn.functional as F
from grids import adam, llama, padded
from oracle import mlp, pipeline, rows, sgd
from torch import nn
from torch.utils.checkpoint import checkpoint

import stagewise as sw
from stagewise import private

LEAK_CASES = {}


def tensor_bytes(*_):
    """Return the size of all real tensors that have been made since the collector's objects were frozen."""
    with private.plain_tensors():
        tensors = [item for item in gc.get_objects() if issubclass(type(item), torch.Tensor)]
        real = [tensor for tensor in tensors if type(tensor).__torch_dispatch__ is torch.Tensor.__torch_dispatch__]
        storages = [tensor.untyped_storage() for tensor in real if tensor.is_cpu]
    storages = [storage for storage in storages if storage.resizable()]  # and not views of the transport's segments
    return sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())


@contextlib.contextmanager
def collector_off():
    gc.collect()
    gc.freeze()  # so that searching takes no time
    gc.disable()
    try:
        yield
    finally:
        gc.enable()


def assert_no_leak(make):
    with collector_off():
        pipe, calls = make()
        gc.collect()  # for what building the model has left
        calls()
        calls()
        steady = tensor_bytes()
        calls()
        assert tensor_bytes() == steady > 0, "A step has left tensors behind."
        gc.collect()
        assert tensor_bytes() == steady, "Planning has left tensors behind."
        del calls
        pipe.close()
        assert tensor_bytes() <= 16, "Closing has left tensors behind."  # stand-ins keep one element of each dtype


def case(function):
    LEAK_CASES[function.__name__] = function
    return function


def add_cases(function, **variants):
    for name, options in variants.items():
        LEAK_CASES[f"{function.__name__}, {name}"] = functools.partial(function, **options)


def fails(call, *args, **kwargs):
    """Unlike `pytest.raises`, this keeps nothing of the error."""
    with contextlib.suppress(sw.PipelineError):
        call(*args, **kwargs)
        raise AssertionError("The call did not fail.")


def training(model, x, y, **options):
    pipe = pipeline(model, **{"optimizer": adam, "microbatches": 4} | options)
    return pipe, lambda: pipe.train_step(x, target=y)


class Residual(nn.Module):
    def __init__(self, checkpointed=False):
        super().__init__()
        self.blocks, self.checkpointed = nn.ModuleList(mlp(4)), checkpointed

    def forward(self, x):
        for block in self.blocks:
            x = x + (checkpoint(block.forward, x, use_reentrant=False) if self.checkpointed else block(x))
        return x


class Hooked(Residual):
    """It is in a cycle of its own, through the hook."""

    def __init__(self):
        super().__init__()
        self.blocks[1].register_forward_hook(self.report)

    def report(self, module, arguments, output):
        sw.log_metric("size", output.abs().mean())


class Remembering(nn.Linear):
    """It keeps its latest output with the history, as routers keep their auxiliary loss."""

    def forward(self, x):
        self.latest = super().forward(x)
        return self.latest


def layers(**options):
    return training(mlp(4), *rows(), **options)


def module(**options):
    return training(Residual(), *rows(), **options)


OPTIONS = {
    "bf16": {"precision": "bf16"},
    "fp16": {"precision": "fp16", "schedule": "zb_h1", "clip_norm": 1.0},
    "planned": {"schedule": "auto", "microbatches": "auto", "precision": "bf16"},
    "interleaved": {"schedule": "interleaved", "recompute": "always", "precision": "bf16"},
    "zb_v": {"schedule": "zb_v", "recompute": "except_last", "precision": "bf16"},
    "offload": {"schedule": "gpipe", "recompute": "offload"},
    "replicas": {"replicas": 2, "shard": "optimizer"},
    "sharded gradients": {"replicas": 2, "shard": "gradients", "precision": "bf16"},
    "sharded parameters": {"replicas": 2, "shard": "parameters", "precision": "bf16"},
    "compiled": {"compile": True},
    "stashing": {"schedule": "pipedream", "precision": "bf16"},
}
add_cases(layers, **OPTIONS, two_buffers={"schedule": "pipedream_2bw"}, xpipe={"schedule": "xpipe"})
add_cases(layers, spectrain={"schedule": "spectrain", "optimizer": sgd}, dualpipe={"schedule": "dualpipe_v"})
add_cases(module, **OPTIONS)


@case
def checkpointed():
    return training(Residual(checkpointed=True), *rows(), precision="bf16")


def remembering(**options):
    model = Residual()
    model.blocks[1] = Remembering(6, 6)
    return training(model, *rows(), **options)


add_cases(remembering, bf16=OPTIONS["bf16"], sharded=OPTIONS["sharded parameters"], stashing=OPTIONS["stashing"])


@case
def convolutions():
    model = [nn.Sequential(nn.Conv1d(2, 2, 3, padding=1), nn.BatchNorm1d(2), nn.Dropout(0.1)) for _ in range(2)]
    return training(model, torch.randn(8, 2, 5), torch.randn(8, 2, 5), batch_norm="deferred", precision="bf16")


@case
def exported():
    x, y = rows()
    return training(torch.export.export(Residual(), (x,), dynamic_shapes=[{0: torch.export.Dim.DYNAMIC}]), x, y)


def language_model(lora=False, **options):
    model, (x, y) = llama(num_hidden_layers=2), padded(4)
    if lora:
        import peft

        model = peft.get_peft_model(model, peft.LoraConfig(r=2, target_modules=["q_proj"], task_type="CAUSAL_LM"))
    pipe = pipeline(model, loss_fn=None, optimizer=adam, microbatches=2, **options)

    def calls():
        pipe.train_step(input_ids=x, labels=y)
        pipe.eval_step(input_ids=x, labels=y)
        pipe(input_ids=x, output_hidden_states=True)
        pipe.generate(input_ids=x, attention_mask=torch.ones_like(x), max_new_tokens=2)
        fails(pipe.generate, input_ids=x + 100, max_new_tokens=2)
        long = x.repeat(3, 10)  # these go through the ranks in parts
        pipe.generate(input_ids=long, max_new_tokens=4, eos_token_id=[1, 2, 3], do_sample=True)
        fails(pipe.generate, input_ids=torch.cat([long, long[:1] + 100]), max_new_tokens=2)

    return pipe, calls


add_cases(language_model, lora={"lora": True, "precision": "bf16"}, sliced={"tensor_parallel": 2})


def loss(function, place, **options):
    model, batch = losses.Model(function, place), losses.batch()
    pipe = model.pipeline(optimizer=adam, microbatches=2, **options)

    def calls():
        pipe.train_step(**model.arguments(*batch))
        pipe.eval_step(**model.arguments(*batch))

    return pipe, calls


add_cases(
    loss,
    counted={"function": losses.LINEAR["masked mean"], "place": "loss_fn"},
    rehearsed={"function": losses.NONLINEAR["rmse"], "place": "forward"},
    rehearsed_within={"function": losses.NONLINEAR["balance"], "place": "a block"},
    joined={"function": losses.MIXING["contrastive"], "place": "loss_fn", "schedule": "gpipe"},
    joined_within={"function": losses.MIXING["contrastive"], "place": "a block"},
)


@case
def paused():
    pipe, (x, y) = pipeline(Residual(), optimizer=adam, precision="bf16"), rows()

    def calls():
        pipe.forward(x)  # dropped without a backward
        step = pipe.forward(x)
        F.mse_loss(step.output, y).backward()
        step.backward()
        pipe.optimizer_step()

    return pipe, calls


class Fussy(nn.Linear):
    """It fails in forward on seven rows, and in backward on nine."""

    def forward(self, x):
        if len(x) == 7:
            raise ValueError("seven rows")
        output = super().forward(x)
        if len(x) == 9 and output.requires_grad:
            output.register_hook(lambda gradient: 1 / 0)
        return output


def failing(outer, **options):
    model = Residual()
    model.blocks[2] = Fussy(6, 6)
    pipe = pipeline(model if outer else list(model.blocks), optimizer=adam, **{"microbatches": 2} | options)
    good, *bad = rows(4), rows(14), rows(18), (rows(4)[0], None)

    def calls():
        pipe.train_step(good[0], target=good[1])
        for x, y in bad:
            fails(pipe.train_step, x, target=y)

    return pipe, calls


add_cases(failing, layers={"outer": False, "precision": "bf16"}, module={"outer": True, "schedule": "zb_h1"})
add_cases(failing, sharded={"outer": True, **OPTIONS["sharded parameters"], "microbatches": 1})


@case
def failing_in_planning():
    pipe, (x, y) = pipeline(Residual(), optimizer=adam), rows(width=5)
    return pipe, lambda: fails(pipe.train_step, x, target=y)


@case
def other_calls():
    model, (x, y) = Hooked(), rows()
    pipe = pipeline(model, optimizer=adam, lr_scheduler=lambda own: torch.optim.lr_scheduler.StepLR(own, 1))

    def calls():
        pipe.train_step(x, target=y)
        pipe.verify(x, target=y)
        pipe.profile(x, target=y)
        pipe.load_state_dict(pipe.state_dict())
        pipe.on_ranks(lambda modules, optimizer: None)
        pipe.fit([(x, y)], progress=False)

    return pipe, calls

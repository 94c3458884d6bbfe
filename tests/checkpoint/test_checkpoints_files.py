"""A checkpoint appears whole or not at all, damage to it is detected, and old formats stay readable."""

import errno
import itertools
import json
import os
import shutil
import threading
import time
import zlib

import pytest
import torch
import torch.nn.functional as F
from oracle import assert_same, dense, mlp, pipeline, plain, rows, sgd
from processes import TESTS
from torch import nn
from torch.optim import lr_scheduler as schedulers

import stagewise as sw
from stagewise.checkpoint import folders, shards

FORMAT_1 = TESTS / "data" / "checkpoint-1"


@pytest.fixture
def pipe():
    with pipeline(mlp(4), optimizer=sgd) as pipe:
        step(pipe)
        yield pipe


def step(pipe):
    x, y = rows()
    pipe.train_step(x, target=y)


def listed(path):
    return sorted(str(file.relative_to(path)) for file in path.rglob("*"))


def before_file_operations(patch, action):
    """Call `action` before each change to the disk, and let no other thread make one meanwhile."""
    lock, inside = threading.RLock(), threading.local()

    def wrapped(operation):
        def call(*args, **kwargs):
            with lock:
                if not getattr(inside, "action", False):
                    inside.action = True
                    try:
                        action(operation.__name__)
                    finally:
                        inside.action = False
                return operation(*args, **kwargs)

        return call

    for name in ("mkdir", "fsync", "replace", "unlink", "rmdir"):
        patch.setattr(os, name, wrapped(getattr(os, name)))


def test_at_every_moment_of_a_save_the_old_or_the_new_one_loads(pipe, tmp_path, monkeypatch):
    path, moments, states = tmp_path / "run", [], {"old": pipe.state_dict()}
    pipe.save(path, extra="old")
    step(pipe)
    states["new"] = pipe.state_dict()
    with monkeypatch.context() as patch:
        before_file_operations(patch, lambda _: moments.append(shutil.copytree(path, tmp_path / str(len(moments)))))
        pipe.save(path, extra="new")
    found = []
    for moment in moments:
        found.append(pipe.load(moment))
        assert_same(pipe.state_dict(), states[found[-1]], exact=True)
        pipe.save(moment)  # This clears away what the kill has left.
        assert len(listed(moment)) == 4
    assert [name for name, _ in itertools.groupby(found)] == ["old", "new"]


def test_a_full_disk_at_every_write(pipe, tmp_path, monkeypatch):
    def fill(operation):
        if operation == "fsync" and next(count) >= room:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    pipe.save(tmp_path, extra="old")
    before = listed(tmp_path)
    for room in range(8):  # noqa: B007 (each rank's shard, receipt and folder; the manifest and its folder)
        count = itertools.count()
        with monkeypatch.context() as patch, pytest.raises(sw.ConfigError, match="No space left"):
            before_file_operations(patch, fill)
            pipe.save(tmp_path, extra="new")
        assert listed(tmp_path) == before and pipe.load(tmp_path) == "old"


def test_only_its_own_files_are_ever_removed(pipe, tmp_path):
    path = tmp_path / "my run [1]"
    pipe.save(path)
    shutil.copytree(path / "save-000001", path / "best")
    shutil.copytree(path / "save-000001", tmp_path / "elsewhere")
    (path / "save-000002").symlink_to(tmp_path / "elsewhere")
    (path / "save-000003").mkdir()
    mine = ["notes", "save-000001/notes", "save-000001/model.safetensors", "save-000003/stagewise-0-0.safetensors"]
    for name in mine:
        (path / name).write_text("mine")
    for number in range(3):
        pipe.save(path, extra=number)
    assert all((path / name).read_text() == "mine" for name in mine)
    assert listed(path / "save-000001") == ["model.safetensors", "notes"]
    assert [pipe.load(folder) for folder in (path, path / "best", tmp_path / "elsewhere")] == [2, None, None]
    pipe.save(path / "best", extra="better")
    assert pipe.load(path / "best") == "better" and len(listed(path / "best")) == 4


def test_keeping_the_last_few(pipe, tmp_path):
    for number in range(5):
        pipe.save(tmp_path, extra=number, keep=3)
    pipe.save(tmp_path, extra=5, keep=None)
    assert [pipe.load(folder) for folder in sorted(tmp_path.iterdir())] == [2, 3, 4, 5]


def test_saving_in_the_background(pipe, tmp_path, monkeypatch):
    gate, write = threading.Event(), shards.write
    monkeypatch.setattr(shards, "write", lambda *args: gate.wait(60) and write(*args))
    expected, extra = pipe.state_dict(), [torch.zeros(1)]
    pipe.save(tmp_path, extra=extra, background=True)
    step(pipe)
    extra[0] += 1
    assert not folders.complete(tmp_path)
    gate.set()
    while not folders.complete(tmp_path):  # The save completes with no further call.
        time.sleep(0.01)
    assert pipe.load(tmp_path) == [0]
    assert_same(pipe.state_dict(), expected, exact=True)


@pytest.mark.parametrize("call", ["save", "load", "wait_for_save", "close"])
def test_a_failure_in_the_background_surfaces(pipe, tmp_path, monkeypatch, call):
    def write(folder, rank, *args, write=shards.write):
        if rank == 1:
            raise OSError("the disk has gone")
        return write(folder, rank, *args)

    monkeypatch.setattr(shards, "write", write)
    pipe.save(tmp_path, background=True)
    with pytest.raises(sw.ConfigError, match="the disk has gone"):
        getattr(pipe, call)(*[tmp_path] * (call in ("save", "load")))
    assert listed(tmp_path) == []


def test_hosts_that_do_not_share_the_folder(pipe, tmp_path, monkeypatch):
    monkeypatch.setattr(folders, "publish", lambda draft, name, data: "-1." in name or draft.with_name(name).touch())
    with pytest.raises(sw.ConfigError, match=r"does not see what rank 1 wrote.*all hosts share"):
        pipe.save(tmp_path)


def rewritten(change):
    """Change a manifest, and give it the right checksum."""

    def rewrite(data):
        body = json.loads(data)
        del body["crc32"]
        change(body)
        return json.dumps(body | {"crc32": zlib.crc32(json.dumps(body, separators=(",", ":")).encode())}).encode()

    return rewrite


LAST, MANIFEST = "stagewise-1-0.safetensors", "stagewise.json"


@pytest.mark.parametrize(
    ("file", "spoil", "message"),
    [
        (LAST, lambda data: data[:-1] + bytes([data[-1] ^ 1]), f"momentum_buffer in {LAST} does not match its checks"),
        (LAST, lambda data: data.replace(b"F64", b"I64"), f"in {LAST} does not match"),
        (LAST, lambda data: data[:-9], f"cannot be read from {LAST}.*remove it to go on from .*save-000001"),
        (LAST, None, f"cannot be read from {LAST}"),
        (MANIFEST, lambda data: data.replace(b'"steps":1', b'"steps":2'), "json does not match its checksum"),
        (MANIFEST, lambda data: data[:100], "json cannot be read"),
        (MANIFEST, lambda data: b"[]", "states no format"),
        (MANIFEST, lambda data: b'{"format": 3}', "has format 3.*up to 2. Upgrade"),
        (MANIFEST, rewritten(lambda m: m["tensors"]["model/3.0.bias"]["slices"].clear()), "do not make up the whole"),
        (MANIFEST, rewritten(lambda m: m["tensors"]["model/3.0.bias"]["slices"][0].update(file="../x")), "no file of"),
    ],
)
def test_damage_is_named_before_anything_changes(pipe, tmp_path, file, spoil, message):
    for _ in range(2):
        pipe.save(tmp_path, keep=2)
    file = tmp_path / "save-000002" / file
    file.write_bytes(spoil(file.read_bytes())) if spoil else file.unlink()
    step(pipe)
    before = pipe.state_dict()
    with pytest.raises(sw.ConfigError, match=message):
        pipe.load(tmp_path)
    assert_same(pipe.state_dict(), before, exact=True)
    assert pipe.steps == 2


def tied():
    layers = mlp(4)
    layers[3][0].weight = layers[0][0].weight
    return layers


def warm_up(phases):
    return lambda o: schedulers.SequentialLR(o, [schedulers.LinearLR(o) for _ in range(phases)], [2, 3][: phases - 1])


@pytest.mark.parametrize(
    ("build", "options", "message"),
    [
        (lambda: mlp(5), {}, "missing: 4.0.weight, 4.0.bias"),
        (lambda: mlp(3), {}, "not in the model: 3.0.weight, 3.0.bias"),
        (lambda: [*mlp(3), dense(5)], {}, r"3.0.bias \(float64 parameter \[6\] for float64 parameter \[5\]\)"),
        (lambda: plain(mlp(4)).float(), {}, "for float32 parameter"),
        (tied, {}, "tied otherwise: 3.0.weight"),
        (lambda: mlp(4), {"optimizer": torch.optim.Adam}, "optimizer is SGD, but the pipeline's is Adam.*model_only"),
        (lambda: mlp(4), {"lr_scheduler": None}, "scheduler is SequentialLR, but the pipeline's is None"),
        (lambda: mlp(4), {"lr_scheduler": warm_up(2)}, "the scheduler refuses its state"),
        (lambda: mlp(4), {"param_groups": lambda _, p: {"lr": p.ndim}}, "1 parameter groups, but the pipeline has 2"),
        (lambda: mlp(4), {"optimizer": lambda p: sgd(p[:-1])}, "group 0 differs in 3.0.bias"),
    ],
)
def test_another_model_or_optimizer_is_named_before_anything_changes(tmp_path, build, options, message):
    usual = {"optimizer": sgd, "lr_scheduler": warm_up(3)}
    with pipeline(mlp(4), **usual) as pipe:
        pipe.save(tmp_path)
    with pipeline(build(), **usual | options) as pipe:
        before = pipe.state_dict()
        with pytest.raises(sw.ConfigError, match=message):
            pipe.load(tmp_path)
        assert_same(pipe.state_dict(), before, exact=True)


def test_wrong_arguments(pipe, tmp_path):
    (tmp_path / "file").touch()
    for call, message in [
        (lambda: pipe.load(tmp_path), "no checkpoint at"),
        (lambda: pipe.load(tmp_path / "file"), "no checkpoint at"),
        (lambda: pipe.save(tmp_path / "file"), "Cannot save to"),
        (lambda: pipe.save(tmp_path, keep=0), "keep=0 is not a count"),
        (lambda: pipe.save(""), "not a path"),
        (lambda: pipe.load(None), "not a path"),
    ]:
        with pytest.raises(sw.ConfigError, match=message):
            call()
    assert listed(tmp_path) == ["file"]


def test_a_rank_reads_only_its_part(pipe, tmp_path, monkeypatch):
    def read(self, name, region, read=shards.Reader.read):
        found.setdefault(threading.current_thread().name, set()).add(name.split("/")[1][0])
        return read(self, name, region)

    found = {}
    monkeypatch.setattr(shards.Reader, "read", read)
    pipe.save(tmp_path)
    with pipeline(mlp(4), split=[1, 3], optimizer=sgd) as other:
        other.load(tmp_path)
    assert found == {"rank 0": {"0"}, "rank 1": {"1", "2", "3"}}


def format_1_model():
    model = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3), nn.Tanh(), nn.Linear(3, 3))
    model[3].weight = model[0].weight
    return model


def format_1_batches():
    return [(x, x.flip(1) ** 2) for x in torch.arange(90.0).sin().reshape(6, 5, 3)]


FORMAT_1_OPTIONS = {
    "optimizer": lambda parameters: torch.optim.AdamW(parameters, lr=0.1, eps=1e-3),
    "lr_scheduler": lambda optimizer: schedulers.MultiStepLR(optimizer, [2, 4], 0.5),
    "microbatches": 1,
}


@pytest.mark.parametrize("windows", [False, True])
def test_format_1_still_loads(tmp_path, windows):
    """`fit` wrote the stored checkpoint on 2 ranks, after 3 steps from these weights. Never regenerate it."""
    model, batches = format_1_model(), format_1_batches()
    for number, parameter in enumerate(model.parameters()):
        parameter.data = (torch.arange(parameter.numel()) + number).cos().reshape(parameter.shape)
    optimizer = FORMAT_1_OPTIONS["optimizer"](model.parameters())
    scheduler = FORMAT_1_OPTIONS["lr_scheduler"](optimizer)
    for x, y in batches:
        F.mse_loss(model(x), y).backward()
        for call in (optimizer.step, scheduler.step, optimizer.zero_grad):
            call()
    path = shutil.copytree(FORMAT_1, tmp_path / "copy")
    if windows:  # Save the file as an editor on Windows would.
        text = json.dumps(json.loads((path / MANIFEST).read_text()), indent=4)
        (path / MANIFEST).write_text(text, encoding="utf-8-sig", newline="\r\n")
    with pipeline(format_1_model(), ranks=3, **FORMAT_1_OPTIONS) as pipe:
        assert pipe.load(path) == {"best": (float("inf"), 1)} and pipe.steps == 3
        assert pipe.fit(batches, checkpoints=path).loss == pytest.approx(0.9191419210735934, rel=1e-9)
        assert_same(pipe.state_dict(), model.state_dict())

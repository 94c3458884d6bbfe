"""Models on the meta device, filled from files."""

import json

import pytest
import torch
import torch.nn.functional as F
from oracle import assert_matches, assert_same, mlp, pipeline, rows
from safetensors.torch import save_file
from torch import nn

import stagewise as sw
from stagewise.utils.weight_files import StoredTensors


class Model(nn.Module):
    def __init__(self, table="reset"):
        super().__init__()
        self.blocks, self.table = nn.ModuleList(mlp(4)), table
        self.blocks[3][0].weight = self.blocks[0][0].weight
        self.register_buffer("scale", torch.arange(6.0, device="cpu" if table == "real" else None), persistent=False)

    def reset_parameters(self):
        if self.table == "reset":
            self.scale.copy_(torch.arange(6.0))

    def forward(self, x):
        for block in self.blocks:
            x = block(x) * self.scale
        return x


def on_meta(*args):
    with torch.device("meta"):
        return Model(*args)


def stored(model, without="blocks.0.0.weight"):
    return {key: value.clone() for key, value in model.state_dict().items() if key != without}


def sharded(folder, state):
    places = {key: f"part {i % 2}.safetensors" for i, key in enumerate(state)}
    for file in set(places.values()):
        save_file({key: state[key] for key in state if places[key] == file}, folder / file)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}), encoding="utf-8-sig")
    return folder


@pytest.mark.parametrize("table", ["reset", "real", "saved"])
@pytest.mark.parametrize("form", ["file", "folder", "shards", "tie stored twice"])
def test_the_same_results(tmp_path, table, form):
    model, (x, y) = Model(), rows()
    state = stored(model, None) if form == "tie stored twice" else stored(model)
    state |= {"scale": model.scale} if table == "saved" else {}
    path = sharded(tmp_path, state) if form == "shards" else tmp_path / "my weights.safetensors"
    if form != "shards":
        save_file(state, path)
    with pipeline(on_meta(table), "auto", weights=tmp_path if form == "folder" else str(path)) as pipe:
        assert_same(pipe.state_dict(), model.state_dict(), exact=True)
        assert_matches(pipe, model, F.mse_loss(model(x), y), x, target=y)


def test_a_rank_reads_only_its_part(tmp_path, monkeypatch):
    keys, read = [], StoredTensors.read
    monkeypatch.setattr(StoredTensors, "read", lambda self, key: (keys.append(key), read(self, key))[1])
    state = stored(Model())
    with pipeline(on_meta(), ranks=4, weights=sharded(tmp_path, state)) as pipe:
        pipe(rows()[0])
    assert sorted(keys) == sorted([*state, "blocks.3.0.weight"])


def test_every_misfit_is_listed(tmp_path):
    state = stored(Model()) | {"surplus": torch.ones(1), "blocks.1.0.bias": torch.ones(7)}
    del state["blocks.2.0.weight"], state["blocks.2.0.bias"]
    message = r"(?s)missing: blocks.2.0.weight, blocks.2.0.bias.*model: surplus.*blocks.1.0.bias \(\[7\] for \[6\]\)"
    with pytest.raises(sw.ConfigError, match=message):
        pipeline(on_meta(), weights=sharded(tmp_path, state))


def test_a_table_in_a_list_is_unknown_but_a_weight_in_one_is_not(tmp_path):
    model, empty = Model(), on_meta()
    empty.listed = [empty.blocks[1][0].weight]
    with pipeline(empty, weights=sharded(tmp_path, stored(model))) as pipe:
        assert_same(pipe.state_dict(), model.state_dict(), exact=True)
    empty.listed.append(torch.ones(2, device="meta"))
    with pytest.raises(sw.ConfigError, match=r"unknown: listed\. .*init_empty_weights"):
        pipeline(empty, weights=tmp_path)


def test_what_cannot_be_known_or_read(tmp_path):
    def refused(message, path=tmp_path, table="reset"):
        with pytest.raises(sw.ConfigError, match=message):
            pipeline(on_meta(table), weights=path)

    refused("does not exist", tmp_path / "nothing")
    refused("has neither")
    sharded(tmp_path, stored(Model()))
    refused("in no file.*scale", table="lost")
    sharded(tmp_path, stored(Model()) | {"blocks.0.0.weight": torch.ones(6, 6)})
    refused("the two differ")
    (shard := tmp_path / "part 0.safetensors").write_bytes(shard.read_bytes()[:-9])
    refused("part 0.safetensors cannot be read")
    (tmp_path / "model.safetensors.index.json").write_text("[]")
    refused("not an index")
    (tmp_path / "config.json").write_text('{"transformers_weights": "lost.safetensors"}')
    refused("lacks lost.safetensors")
    (tmp_path / "config.json").write_text('{"transformers_weights": "lost.safetensors",}')
    refused("config.json is not a JSON object")

"""A watch that is kept from unit to unit must see what a new one would."""

import itertools
import types
import weakref

import pytest
import torch
from generating import assert_same_tokens, llama, piped, prompts
from torch import nn
from transformers import Cache

from stagewise.model.module.blocks import Block
from stagewise.model.module.watching import BlockWatches, Watched, lasting
from stagewise.values import mutable

BLOCK = Block.of(nn.Identity())


def new_cache():
    return types.SimpleNamespace(layers=[{"keys": torch.zeros(1), "length": 0} for _ in range(2)])


def changes_of(watched):
    return {path: (ids(old), ids(new)) for part in watched for path, old, new in part.changes()}


def ids(content):
    return [id(item) for item in (content.values() if isinstance(content, dict) else content)]


WRITES = [
    lambda cache, given: cache.layers[0].update(keys=torch.zeros(1)),
    lambda cache, given: cache.layers[1].update(keys=torch.zeros(1), length=1),
    lambda cache, given: cache.layers[1].update(keys=cache.layers[0]["keys"]),
    lambda cache, given: cache.layers[1].update(length=(cache.layers[0]["keys"],)),
    lambda cache, given: cache.layers[0].update(keys=None),
    lambda cache, given: cache.layers[0].update(values=torch.zeros(1)),
    lambda cache, given: cache.layers.insert(0, {"keys": torch.zeros(1)}),
    lambda cache, given: cache.layers.reverse(),
    lambda cache, given: given.update(shared=cache.layers[0]["keys"]),
    lambda cache, given: given.update(renamed=given.pop("cache", cache)),
]


@pytest.mark.parametrize("within_unit", [False, True])
def test_a_kept_watch_agrees_with_a_new_one(within_unit):
    for writes in itertools.product(WRITES, repeat=3):
        cache, watches = new_cache(), BlockWatches()
        given = {"x": torch.zeros(1), "cache": cache}
        with lasting([cache]):
            for write in (*writes, WRITES[0]):
                watched, expected = watches.begin(BLOCK, dict(given)), Watched.of(mutable.walk(given.items()))
                reached = watched[0].reached | watched[-1].reached
                assert {key: path for key, (path, _) in reached.items()} == {
                    key: path for key, (path, _) in expected.reached.items()
                }
                if within_unit:
                    write(cache, given)
                assert changes_of(watched) == changes_of([expected])
                if not within_unit:
                    write(cache, given)


def test_a_unit_within_a_unit_does_not_take_the_outer_ones_changes():
    cache, watches = new_cache(), BlockWatches()
    with lasting([cache]):
        changes_of(watches.begin(BLOCK, {"cache": cache}))
        outer = watches.begin(BLOCK, {"cache": cache})
        cache.layers[0]["length"] = 1
        assert not changes_of(watches.begin(BLOCK, {"cache": cache}))
        assert list(changes_of(outer)) == [("cache", "layers", 0)]


def test_a_kept_watch_lets_go_of_a_replaced_tensor():
    cache = new_cache()
    old = weakref.ref(cache.layers[0]["keys"])
    with lasting([cache]):
        watched = BlockWatches().begin(BLOCK, {"cache": cache})
        cache.layers[0]["keys"] = torch.zeros(1)
        changes_of(watched)
        del watched
        assert old() is None


def test_each_rank_walks_the_cache_once_for_each_token(monkeypatch):
    model, walk, walks = llama(), mutable.walk, []

    def counted(roots):
        reached = walk(roots)
        walks.extend(path for path, value in reached.values() if isinstance(value, Cache))
        return reached

    def count(tokens):
        walks.clear()
        assert_same_tokens(pipe, model, **prompts(1), min_new_tokens=tokens, max_new_tokens=tokens)
        return len(walks)

    monkeypatch.setattr(mutable, "walk", counted)
    with piped(model, ranks=2) as pipe:
        count(1)
        assert count(5) - count(2) == 3 * 2

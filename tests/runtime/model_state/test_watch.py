"""A watch finds exactly the containers that have changed, whatever else has changed beside them."""

import itertools
from collections import deque

from torch import nn

from stagewise.values import mutable


def module_attributes():
    module = nn.Module()
    module.scale = 1
    return vars(module)


CHANGES = [
    (list, lambda store: store.append(1)),
    (lambda: [1, 1], list.pop),
    (lambda: [1, 1], lambda store: store.__setitem__(0, 1.0)),
    (module_attributes, lambda store: store.update(scale=True)),
    (lambda: deque([1, 1]), lambda store: store.append(1)),
    (module_attributes, lambda store: store.update(other=store.pop("scale"))),
    (lambda: {"a": 1, "b": 1}, lambda store: store.update(a=store.pop("a"))),
    (module_attributes, lambda store: store.update(new=1)),
    (lambda: {1}, set.clear),
]


def test_every_combination_of_changes_is_found_and_undone():
    for order in (CHANGES, CHANGES[::-1]):
        for chosen in itertools.product([False, True], repeat=len(order)):
            watch = mutable.Watch(make() for make, _ in order)
            positions = list(itertools.compress(itertools.count(), chosen))
            for position in positions:
                order[position][1](watch.stores[position])
            assert list(watch.revert()) == positions
            assert list(map(mutable.content, watch.stores)) == watch.before


def test_a_change_is_found_behind_a_container_that_has_shrunk():
    watch = mutable.Watch([[0, 1], [1, 2]])
    watch.stores[0].pop()
    watch.stores[1][1] = 1  # the items 0, 1, 1 now look like the first three of before
    assert watch.changed() == [0, 1]


def test_only_the_containers_that_have_changed_are_compared_in_python(monkeypatch):
    watch, compared, differs = mutable.Watch(module_attributes() for _ in range(50)), [], mutable._differs
    monkeypatch.setattr(mutable, "_differs", lambda *pair: compared.append(pair) or differs(*pair))
    watch.stores[7]["scale"], watch.stores[9]["new"] = 2, 3
    assert watch.changed() == [7, 9] and len(compared) == 2

"""The guard with which every adapter refuses the replacements that it would ignore."""

import copy
import functools
from unittest import mock

import pytest
from torch import nn

from stagewise.compat.overrides import Guard, OverrideError


class Engine(nn.Module):
    def __init__(self):
        super().__init__()
        self.stages, self.layer = 2, nn.ReLU()
        GUARD.fix(self)

    def limit(self):
        return 1.0


GUARD = Guard(Engine, unused={"_clip limit": "Give clip_norm=."}, fixed={"stages layer": "Make another."})


@GUARD.adopt
class AdaptersOwn(Engine):
    def limit(self):
        return 2.0


@pytest.mark.parametrize("name", ["_clip", "limit"])
def test_each_way_to_replace_an_unused_name_is_refused(name):
    refused = functools.partial(pytest.raises, OverrideError, match=rf"Engine\.{name},.* Give clip_norm=\.$")
    with refused():
        type("Subclass", (Engine,), {name: print})()
    engine = AdaptersOwn()
    for owner in (Engine, AdaptersOwn, engine):
        with mock.patch.object(owner, name, functools.wraps(Engine.limit)(lambda _: 0), create=True), refused():
            GUARD.check(engine)
        GUARD.check(engine)


def test_a_module_under_an_unused_name_is_refused():
    engine = Engine()
    engine._clip = nn.Hardtanh()
    with pytest.raises(OverrideError, match="_clip"):
        GUARD.check(engine)


def test_a_fixed_attribute_keeps_its_value():
    engine = copy.deepcopy(Engine())
    engine.stages, engine.mine = 2.0, 1
    GUARD.check(engine)
    engine.stages, engine.layer = 3, nn.ReLU()
    with pytest.raises(OverrideError, match=r"(?s)Engine\.layer,.*Engine\.stages,.*Make another"):
        GUARD.check(engine)

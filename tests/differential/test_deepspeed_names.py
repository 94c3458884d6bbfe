"""Every name that DeepSpeed's pipelines use is followed or refused, and the adapter has no name that could collide."""

import ast
import importlib.util
import json
from pathlib import Path

import pytest
from deepspeed_names import CALLED, NO_EFFECT, READ, names
from processes import TESTS, job

from stagewise.compat.deepspeed import guards

SPEC = importlib.util.find_spec("deepspeed")
pytestmark = [pytest.mark.differential, pytest.mark.skipif(SPEC is None, reason="needs DeepSpeed")]

CLASSES = {
    "engine": "DeepSpeedEngine PipelineEngine DualPipeVEngine",
    "module": "PipelineModule DualPipeVModule",
    "grid": "PipelineParallelGrid",
    "topology": "ProcessTopology",
    "scheduler": "WarmupLR WarmupDecayLR WarmupCosineLR OneCycle LRRangeTest",
    "spec": "LayerSpec TiedLayerSpec",
}
FILES = "engine lr_schedules pipe/engine pipe/dualpipev pipe/module pipe/topology pipe/p2p utils"
ENTRIES = """__init__ train_batch eval_batch save_checkpoint load_checkpoint compile forward backward
    _backward_prologue _backward_prologue_per_tensor"""
"""The methods of the engine that are called from outside it, or through `super()` or a hook."""


@pytest.fixture(scope="module")
def trees():
    return [ast.parse((Path(SPEC.origin).parent / f"runtime/{file}.py").read_text()) for file in FILES.split()]


def attributes(nodes, context, owner=None):
    """Return the attributes that the code reads or assigns, on the variable `owner` or on anything."""
    found = [node for root in nodes for node in ast.walk(root) if isinstance(node, ast.Attribute)]
    return {n.attr for n in found if isinstance(n.ctx, context) and owner in (None, getattr(n.value, "id", ""))}


def used_names(trees, kind):
    classes = [node for tree in trees for node in tree.body if getattr(node, "name", "") in names(CLASSES, kind)]
    methods = [node for cls in classes for node in cls.body if isinstance(node, ast.FunctionDef)]
    if kind != "engine":
        members = {method.name for method in methods} | attributes(classes, ast.Store, "self")
        return members & attributes(trees, ast.Load)
    # Most of the engine's methods are for programs to call, so only those count that its own code can reach.
    used = {*ENTRIES.split(), *(method.name for method in methods if method.name.startswith("_exec_"))}
    while more := attributes([method for method in methods if method.name in used], ast.Load, "self") - used:
        used |= more
    return used


def refused_names(kind):
    tables = [getattr(guards, f"{kind.upper()}_{part}", {}) for part in ("UNUSED", "FIXED")]
    return {name for table in tables for key in table for name in key.split()}


@pytest.mark.parametrize("kind", CLASSES)
def test_each_name_that_the_original_uses_is_followed_or_refused(trees, kind):
    used = {name for name in used_names(trees, kind) if not name.startswith("__")}
    known = refused_names(kind).union(*(names(table, kind) for table in (CALLED, READ, NO_EFFECT)))
    assert used
    assert sorted(used - known) == []


def test_the_adapters_own_names_cannot_collide_with_a_subclasss(tmp_path):
    program = TESTS / "programs/deepspeed_members.py"
    job("-m", 1, "stagewise.compat", program, tmp_path / "adapter")
    job(program, 1, tmp_path / "original", DS_ACCELERATOR="cpu")
    adapter, original = (json.loads((tmp_path / name).read_text()) for name in ("adapter", "original"))
    added = {
        f"{kind}.{name}" for kind in adapter for name in {*adapter[kind]} - {*original[kind]} - refused_names(kind)
    }
    assert not {name for name in added if "__" not in name and "._stagewise_" not in name}

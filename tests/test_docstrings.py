"""`help()` must be enough to use the pipeline, so each public call documents all its parameters."""

import dataclasses
import inspect
import re

import pytest

import stagewise as sw
from stagewise import results
from stagewise.options import Options
from stagewise.paused import PausedStep

RESULTS = [value for value in vars(results).values() if getattr(value, "__module__", "") == results.__name__]
CLASSES = [sw.Pipeline, sw.LossScale, sw.PipelineError, sw.ConfigError, sw.RankError, PausedStep, *RESULTS]
MEMBERS = {
    f"{cls.__name__}.{name}": member
    for cls in CLASSES
    for name, member in vars(cls).items()
    if (name == "__call__" or not name.startswith("_")) and hasattr(member, "__get__")
}
PUBLIC = {cls.__name__: cls for cls in CLASSES} | MEMBERS


def parameters_of(call):
    """Return the names that a user passes to a call, or reads from a result."""
    if call in RESULTS:
        return list(call.__annotations__)
    function = call.__init__ if inspect.isclass(call) else call
    if call is PausedStep or not inspect.isfunction(function):  # only the pipeline constructs a paused step
        return []
    return [name for name in inspect.signature(function).parameters if name != "self"]


@pytest.mark.parametrize("name", PUBLIC)
def test_a_public_call_documents_each_parameter(name):
    call = PUBLIC[name]
    assert call.__doc__
    entries = re.findall(r"^    \**([a-z_]+): ", inspect.cleandoc(call.__doc__), re.MULTILINE)
    assert call is PausedStep or entries == parameters_of(call)
    if inspect.isfunction(call) and call.__annotations__["return"] is not None:
        assert "Returns:" in call.__doc__


def test_every_option_of_the_pipeline_reaches_the_workers():
    """`Options` takes its fields by name, so a name that only one of the two has would go unnoticed."""
    parameters = set(inspect.signature(sw.Pipeline).parameters)
    fields = {field.name for field in dataclasses.fields(Options)}
    assert parameters - fields == {"model", "example", "device", "weights"}
    assert fields - parameters == {"early_offload", "experts", "from_files", "microbatches_given", "sliced"}


def test_the_pipelines_example_runs():
    example = inspect.getdoc(sw.Pipeline).partition("Example:\n")[2].partition("\nArgs:")[0]
    exec(f"import torch\nimport stagewise as sw\nif True:\n{example}", {})

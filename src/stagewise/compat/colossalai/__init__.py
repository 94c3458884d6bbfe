"""ColossalAI's tracer, split passes and RPC pipeline of November 2022, on Stagewise.

A program traces its model (tracer.py), cuts the graph into partitions (passes.py), and gives an engine (engines.py) a
function that builds one partition. The engine's workers call that function and run the result (worker.py).
"""

from typing import Any

from stagewise.compat.colossalai.engines import ChimeraPipelineEngine, FillDrainPipelineEngine, OneFOneBPipelineEngine
from stagewise.compat.colossalai.job import assert_close, disable_existing_loggers, launch, ppg
from stagewise.compat.colossalai.passes import (
    avgnode_split_pass,
    balanced_split_pass,
    balanced_split_pass_v2,
    get_fx_topology,
    split_with_split_nodes_pass,
    uniform_split_pass,
)
from stagewise.compat.colossalai.rpc_test_utils import parse_args, rpc_run
from stagewise.compat.colossalai.tracer import ColoTracer
from stagewise.compat.paths import mirror
from stagewise.compat.pipelining import pipe_split

__all__ = [
    "ChimeraPipelineEngine",
    "ColoTracer",
    "FillDrainPipelineEngine",
    "OneFOneBPipelineEngine",
    "avgnode_split_pass",
    "balanced_split_pass",
    "balanced_split_pass_v2",
    "get_fx_topology",
    "launch",
    "parse_args",
    "rpc_run",
    "split_with_split_nodes_pass",
    "uniform_split_pass",
]

_ENGINES = [ChimeraPipelineEngine, FillDrainPipelineEngine, OneFOneBPipelineEngine]
_PASSES: dict[str, Any] = {name: globals()[name] for name in __all__ if "_pass" in name}
_PIPELINE: dict[str, Any] = {
    "initialize": [launch],
    "pipeline.pipeline_process_group": {"ppg": ppg},
    "pipeline.rpc": _ENGINES,
    "pipeline.rpc._pipeline_schedule": _ENGINES,
    "pipeline.rpc.utils": [parse_args, rpc_run],
    "pipeline.middleware.adaptor": [get_fx_topology],
    "pipeline.middleware.adaptor.fx": {"get_topology": get_fx_topology},
}

mirror(
    __name__,
    {
        "fx": [ColoTracer],
        "fx.tracer": [ColoTracer],
        "fx.tracer.tracer": [ColoTracer],
        "fx.passes": _PASSES,
        "fx.passes.adding_split_node_pass": _PASSES | {"pipe_split": pipe_split},
        "logging": [disable_existing_loggers],
        "testing": [assert_close],
        **_PIPELINE,
        **{f"legacy.{path}": names for path, names in _PIPELINE.items()},
    },
    native="Use stagewise.Pipeline(model); see docs/compat.md.",
    sealed=["fx.passes", "fx.tracer", "legacy.pipeline", "pipeline"],
)

"""The adapter for FairScale's pipelines. docs/compat.md says what it covers.

`remote/` implements `DistributedPipeline`, and `multiprocess/` implements `MultiProcessPipe`, `AsyncPipe` and
`AMPnetPipe`. FairScale's import paths, such as `fairscale.nn.pipe`, have no files: the table below creates them.
"""

import inspect
from types import ModuleType
from typing import Any

from stagewise.compat.fairscale import groups, spawning
from stagewise.compat.fairscale.checkpointing import is_checkpointing, is_recomputing
from stagewise.compat.fairscale.groups import get_pipeline_parallel_group, initialize_model_parallel
from stagewise.compat.fairscale.multiprocess.ampnet import AMPnetPipe
from stagewise.compat.fairscale.multiprocess.batch_norm import DeferredBatchNorm
from stagewise.compat.fairscale.multiprocess.layout import LazyModule
from stagewise.compat.fairscale.multiprocess.optimizers import MySGD, SpectrainSGDMomentum, XpipeAdam
from stagewise.compat.fairscale.multiprocess.pipes import AsyncPipe, MultiProcessPipe, PipelineStyle
from stagewise.compat.fairscale.multiprocess.skips import Namespace, pop, skippable, stash, verify_skippables
from stagewise.compat.fairscale.remote.graph import PipelineModulesGraph
from stagewise.compat.fairscale.remote.pipeline import DistributedLoss, DistributedPipeline
from stagewise.compat.fairscale.remote.trace import make_graph
from stagewise.compat.fairscale.scaler import GradScaler
from stagewise.compat.fairscale.spawning import dist_init, get_worker_map, set_random_seed, torch_spawn
from stagewise.compat.paths import mirror

__all__ = [
    "AMPnetPipe",
    "AsyncPipe",
    "DistributedLoss",
    "DistributedPipeline",
    "GradScaler",
    "LazyModule",
    "MultiProcessPipe",
    "MySGD",
    "Namespace",
    "PipelineModulesGraph",
    "SpectrainSGDMomentum",
    "XpipeAdam",
    "dist_init",
    "get_pipeline_parallel_group",
    "get_worker_map",
    "initialize_model_parallel",
    "is_checkpointing",
    "is_recomputing",
    "make_graph",
    "pop",
    "set_random_seed",
    "skippable",
    "stash",
    "torch_spawn",
    "verify_skippables",
]


def _public_functions(module: ModuleType) -> list[Any]:
    functions = inspect.getmembers(module, inspect.isfunction)
    return [value for name, value in functions if value.__module__ == module.__name__ and not name.startswith("_")]


mirror(
    __name__,
    {
        "experimental.nn.ampnet_pipe": [AMPnetPipe, MySGD, SpectrainSGDMomentum, XpipeAdam],
        "experimental.nn.ampnet_pipe.pipe": [AMPnetPipe],
        "experimental.nn.distributed_pipeline": [DistributedLoss, DistributedPipeline, PipelineModulesGraph],
        "experimental.nn.distributed_pipeline.graph": [PipelineModulesGraph],
        "experimental.nn.distributed_pipeline.loss": [DistributedLoss],
        "experimental.nn.distributed_pipeline.pipeline": [DistributedPipeline],
        "experimental.nn.distributed_pipeline.trace": [make_graph],
        "fair_dev.testing.testing": _public_functions(spawning),
        "nn.model_parallel": _public_functions(groups),
        "nn.model_parallel.initialize": _public_functions(groups),
        "nn.pipe": [AsyncPipe, LazyModule, MultiProcessPipe, is_checkpointing, is_recomputing],
        "nn.pipe.async_pipe": [AsyncPipe],
        "nn.pipe.batchnorm": [DeferredBatchNorm],
        "nn.pipe.checkpoint": [is_checkpointing, is_recomputing],
        "nn.pipe.multiprocess_pipe": [LazyModule, MultiProcessPipe],
        "nn.pipe.skip": [Namespace, pop, skippable, stash, verify_skippables],
        "nn.pipe.types": [LazyModule, PipelineStyle],
        "optim": [GradScaler, MySGD, SpectrainSGDMomentum, XpipeAdam],
        "optim.grad_scaler": [GradScaler],
        "utils.testing": _public_functions(spawning),
    },
    native="Use stagewise.Pipeline, which also has replicas=, shard= and tensor_parallel=; see docs/compat.md.",
    sealed=[
        "experimental.nn.ampnet_pipe.pipe",
        *(f"experimental.nn.distributed_pipeline.{name}" for name in ("graph", "loss", "pipeline", "trace")),
        "nn.model_parallel.initialize",
        *(f"nn.pipe.{name}" for name in ("async_pipe", "batchnorm", "checkpoint", "multiprocess_pipe")),
    ],
)

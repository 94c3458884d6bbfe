"""DeepSpeed's pipeline API on Stagewise. docs/compat.md says what is covered.

A program builds a `PipelineModule` (model/) on a grid of processes (distributed/), and passes it to `initialize`
(entry.py). That reads the configuration (config/), makes the optimizer and the scheduler (optim/), and returns a
`PipelineEngine` (engine.py). The engine runs batches on a `sw.Pipeline` (execution/), and reads and writes DeepSpeed's
checkpoints (saving/).

guards.py lists the insides of DeepSpeed's classes that a program cannot replace.

DeepSpeed's own import paths, such as `deepspeed.runtime.pipe`, come from the table at the end of this file. Do not name
a new module here after one of DeepSpeed's, or importing that would no longer say that it is not covered.
"""

import torch.distributed as dist

import stagewise as sw
from stagewise.compat.ambient import seed_generators
from stagewise.compat.deepspeed import accelerator, logs
from stagewise.compat.deepspeed.accelerator import get_accelerator
from stagewise.compat.deepspeed.config.settings import DeepSpeedConfig
from stagewise.compat.deepspeed.data import RepeatingLoader
from stagewise.compat.deepspeed.distributed import topology
from stagewise.compat.deepspeed.distributed.grid import PipelineParallelGrid
from stagewise.compat.deepspeed.distributed.job import init_distributed
from stagewise.compat.deepspeed.engine import PipelineEngine
from stagewise.compat.deepspeed.entry import add_config_arguments, initialize
from stagewise.compat.deepspeed.model import checkpointing as recomputation
from stagewise.compat.deepspeed.model import partition, zero3
from stagewise.compat.deepspeed.model.dualpipev import DualPipeVModule
from stagewise.compat.deepspeed.model.module import PipelineModule
from stagewise.compat.deepspeed.model.specs import LayerSpec, TiedLayerSpec
from stagewise.compat.deepspeed.optim import optimizers
from stagewise.compat.deepspeed.optim.schedulers import SCHEDULERS
from stagewise.compat.deepspeed.saving.save import RELEASE
from stagewise.compat.paths import mirror

__all__ = [
    "DeepSpeedEngine",
    "LayerSpec",
    "PipelineEngine",
    "PipelineModule",
    "RepeatingLoader",
    "TiedLayerSpec",
    "add_config_arguments",
    "get_accelerator",
    "init_distributed",
    "initialize",
]
__version__ = RELEASE

# Libraries that find DeepSpeed installed import this name for their `isinstance` checks.
DeepSpeedEngine = PipelineEngine

_LAYERS = [PipelineModule, LayerSpec, TiedLayerSpec]
_CHECKPOINTING = {
    "checkpoint": recomputation.checkpoint,
    "non_reentrant_checkpoint": recomputation.checkpoint,
    "configure": recomputation.configure,
    "reset": recomputation.reset,
}
_LOGGING = {
    "logger": logs.logger,
    "log_dist": logs.log_dist,
    "set_log_level_from_string": logs.set_log_level_from_string,
}
_FROM_TORCH = """ReduceOp is_initialized is_available get_rank get_world_size get_global_rank get_backend new_group
    destroy_process_group barrier monitored_barrier broadcast broadcast_object_list reduce all_reduce gather all_gather
    all_gather_object all_gather_into_tensor scatter reduce_scatter reduce_scatter_tensor all_to_all all_to_all_single
    send recv isend irecv batch_isend_irecv"""
_COMM = {name: getattr(dist, name) for name in _FROM_TORCH.split()} | {
    "init_distributed": init_distributed,
    "get_local_rank": accelerator.get_local_rank,
    "get_world_group": lambda: dist.group.WORLD,
}

mirror(
    __name__,
    {
        "accelerator": [get_accelerator],
        "checkpointing": _CHECKPOINTING,
        "comm": _COMM,
        "comm.comm": _COMM,
        "ops.adam": [optimizers.FusedAdam, optimizers.DeepSpeedCPUAdam],
        "ops.lamb": [optimizers.FusedLamb],
        "ops.lion": [optimizers.FusedLion],
        "pipe": [*_LAYERS, DualPipeVModule],
        "runtime.activation_checkpointing.checkpointing": _CHECKPOINTING,
        "runtime.config": [DeepSpeedConfig],
        "runtime.dataloader": [RepeatingLoader],
        "runtime.engine": {"DeepSpeedEngine": DeepSpeedEngine},
        "runtime.lr_schedules": SCHEDULERS,
        "runtime.pipe": [*_LAYERS, topology.ProcessTopology],
        "runtime.pipe.dualpipev": {"DualPipeVModule": DualPipeVModule, "DualPipeVEngine": PipelineEngine},
        "runtime.pipe.engine": [PipelineEngine, sw.PipelineError],
        "runtime.pipe.module": [*_LAYERS, sw.PipelineError],
        "runtime.pipe.topology": [
            topology.ProcessTopology,
            topology.PipeDataParallelTopology,
            topology.PipeModelDataParallelTopology,
            PipelineParallelGrid,
        ],
        "runtime.utils": {
            "set_random_seed": seed_generators,
            "partition_uniform": partition.partition_uniform,
            "partition_balanced": partition.partition_balanced,
            "see_memory_usage": logs.see_memory_usage,
        },
        "utils": {"RepeatingLoader": RepeatingLoader, **_LOGGING},
        "utils.logging": _LOGGING,
        "zero": [zero3.Init, zero3.GatheredParameters],
    },
    native=(
        "It covers DeepSpeed's pipelines. Use stagewise.Pipeline for any other model, with replicas= and shard=, and "
        "for a schedule or a step of your own."
    ),
    sealed=["checkpointing", "comm", "ops", "runtime", "PipelineEngine", "PipelineModule", "DualPipeVEngine"],
)

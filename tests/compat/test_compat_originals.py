"""Each name of the originals' classes is followed or refused, and the adapters' private names are apart from them.

The programs of tests/programs show that the followed names take effect. DeepSpeed has tests of its own.
"""

import ast
import inspect
import operator

import pytest
import torch
from original_classes import members, refused

from stagewise.compat import colossalai, fairscale, pipelining, pippy
from stagewise.compat.pipelining import base, pipe, stage

SCHEDULES = """_PipelineSchedule PipelineScheduleSingle PipelineScheduleMulti _PipelineScheduleRuntime ScheduleGPipe
    Schedule1F1B ScheduleLoopedBFS ScheduleInterleaved1F1B ScheduleInterleavedZeroBubble ScheduleZBVZeroBubble
    ScheduleDualPipeV"""
FOLLOWED = {
    "schedules.py": """step eval scale_grads _loss_fn _has_backward _args_chunk_spec _kwargs_chunk_spec
        _output_merge_spec _split_inputs _compute_loss _merge_outputs""",
    "stage.py": "submod",
    "_IR.py": "forward from_tracing get_stage_module build_stage info print_readable replicated_params",
}
NO_EFFECT = {
    "schedules.py": """rank pp_group_size n_local_stages num_stages _num_stages backward_counter bwd_recv_ops
        fwd_recv_ops unshard_ops unsharded_stages _stage_forward_initialized _stage_backward_initialized
        _stages_forward_initialized _stages_backward_initialized _backward_requires_autograd _defer_pp_recv _dump_csv
        _simulate""",
    "stage.py": """has_backward _has_backward chunks name node log_prefix submod_to_stage_index backward_state bwd_cache
        fwd_cache dw_runner _fwd_inputs_for_bwd_meta _fwd_kwargs_tensors_for_bwd_meta _fwd_outputs_for_bwd_meta
        _inference_mode _mesh_cache _runtime_validate _stage_meta _user_meta""",
    "_IR.py": "",
}
"""These are the original's bookkeeping, copies of other values, and settings that cannot change a result."""


@pytest.mark.skipif(not torch.__version__.startswith("2.13"), reason="the adapter follows PyTorch 2.13")
@pytest.mark.parametrize(
    ("file", "classes", "guard"),
    [
        ("schedules.py", SCHEDULES, base._GUARD),
        ("stage.py", "_PipelineStageBase _PipelineStage PipelineStage", stage.STAGE_GUARD),
        ("_IR.py", "Pipe", pipe._GUARD),
    ],
    ids=["schedules", "stages", "pipe"],
)
def test_each_name_in_pytorch_s_classes_is_followed_or_refused(file, classes, guard):
    names = members("torch", f"distributed/pipelining/{file}", classes)
    assert names - refused(guard) == {*FOLLOWED[file].split(), *NO_EFFECT[file].split()}


ORIGINALS_PRIVATE_NAMES = {
    *FOLLOWED["schedules.py"].split(),
    *("_n_microbatches", "_stage", "_stages"),
    *("_track", "_commit", "_unscale_grads_"),  # FairScale's batch norm and scaler
    "_get_actual_stage_num",  # ColossalAI's engines
}


@pytest.mark.parametrize("adapter", [fairscale, pipelining, pippy, colossalai], ids=lambda adapter: adapter.__name__)
def test_private_names_cannot_collide_with_a_subclass_s(adapter):
    public = [value for value in vars(adapter).values() if inspect.isclass(value)]
    if adapter is fairscale:
        public.append(fairscale.multiprocess.skips.Skippable)
    own = {parent for cls in public for parent in cls.__mro__ if parent.__module__.startswith("stagewise.")}
    names = {name for cls in own for name in vars(cls) if not hasattr(cls.__base__, name) and "__" not in name}
    for node in (node for cls in own for node in ast.walk(ast.parse(inspect.getsource(cls)))):
        if isinstance(node, ast.Attribute) and getattr(node.value, "id", "") == "self":
            names.add(node.attr)
    private = {name for name in names if name.startswith("_") and not name.startswith(("__", "_stagewise_"))}
    generated = {*vars(fairscale.stash), *vars(pipelining.SplitPoint)}  # A named tuple and an enum get these.
    assert names and private - generated <= ORIGINALS_PRIVATE_NAMES


@pytest.mark.parametrize(
    ("adapter", "path", "name"),
    [
        (pippy, "microbatch", "_debug_mask_minibatches"),
        (pipelining, "microbatch", "_debug_mask_minibatches"),
        (pipelining, "schedules", "merge_chunks"),
        (fairscale, "nn.pipe.async_pipe", "verify_module"),
        (colossalai, "pipeline.rpc._pipeline_schedule", "OneFOneBWorker"),
    ],
)
def test_a_patch_of_a_module_is_refused(adapter, path, name):
    with pytest.raises(ValueError, match=rf"{path}\.{name}, which.*stagewise\.Pipeline"):
        setattr(operator.attrgetter(path)(adapter), name, True)


def test_the_mask_switch_may_be_turned_off():
    pippy.microbatch._debug_mask_minibatches = False
    args, _ = pippy.microbatch.split_args_kwargs_into_chunks((torch.ones(8, 3),), {}, 4)
    assert args[0][0].shape == (2, 3)

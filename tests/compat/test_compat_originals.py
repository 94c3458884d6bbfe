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
from stagewise.compat.colossalai import engines, tracer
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


COLOSSALAI_ENGINE = """checkpoint chunk criterion data_process_func device forward_backward get_input_pp_ranks
    get_output_pp_ranks initialize_optimizer metric num_microbatches optimizer_class partition_fn
    pp_rank_to_module_partition_id pp_rank_to_rpc_worker_id pp_rank_to_worker_rref remote_grad remote_numels
    remote_parameters stage_num step use_1F1B virtual_stage_num worker_type _check_argument _collect_forward_result
    _consume_constraint _create_pp_rank_to_module_partition_id _create_pp_rank_to_rpc_worker_id _create_ret_future
    _ensure_backward _get_actual_stage_num _init_worker _reset_worker _set_input _set_labels _subscribe_forward"""
COLOSSALAI_TRACER = """act_ckpt_region_count call_module concrete_args create_node create_proxy graph
    inside_torch_checkpoint_func meta_args orig_forward orig_torch_tensor_methods patched_torch_tensor_methods proxy
    proxy_cls trace trace_act_ckpt trace_activation_checkpoint tracer_type _configure_tracer_type
    _disable_module_getattr _meta_data_computing _module_getattr"""
PIPPY_STAGE = """act_send_info args_recv_info backward_maybe_with_nosync backward_one_chunk bwd_chunk_id chunks
    clear_runtime_states device find_dst_rank forward forward_maybe_with_nosync forward_one_chunk fwd_cache fwd_chunk_id
    get_bwd_recv_ops get_bwd_send_ops get_fwd_recv_ops get_fwd_send_ops get_stage_index_of_submod grad_recv_info
    grad_send_info grads_input group group_rank group_size has_backward is_first is_last log_prefix name node num_stages
    output_chunks pipe_info set_requires_grad stage_index stage_index_to_group_rank submod submod_to_stage_index
    _configure_data_parallel_mode _create_act_recv_buffers _create_act_send_info _create_grad_recv_info
    _create_grad_send_info _get_recv_ops _has_backward _map_tensor_from_recv_info _move_ops_to_device
    _move_submod_to_device _prepare_forward_infra _retrieve_recv_activations _retrieve_recv_grads"""
"""These are the members in ColossalAI 0.3.6, and in PiPPy's `_PipelineStage.py` at b4fa476."""


@pytest.mark.parametrize(
    ("names", "guard", "followed", "no_effect"),
    [
        (
            COLOSSALAI_ENGINE,
            engines._GUARD,
            "forward_backward initialize_optimizer step remote_grad remote_parameters",
            "remote_numels",
        ),
        (
            COLOSSALAI_TRACER,
            tracer._GUARD,
            "call_module create_node create_proxy graph proxy trace trace_act_ckpt",
            """act_ckpt_region_count concrete_args inside_torch_checkpoint_func meta_args orig_forward tracer_type
            orig_torch_tensor_methods patched_torch_tensor_methods _disable_module_getattr""",
        ),
        (
            PIPPY_STAGE,
            stage.STAGE_GUARD,
            "submod",
            """bwd_chunk_id chunks forward fwd_cache fwd_chunk_id grads_input has_backward log_prefix name node
            set_requires_grad submod_to_stage_index _has_backward""",
        ),
    ],
    ids=["ColossalAI's engines", "ColoTracer", "PiPPy's stages"],
)
def test_each_name_in_the_retired_libraries_is_followed_or_refused(names, guard, followed, no_effect):
    assert set(names.split()) - refused(guard) == {*followed.split(), *no_effect.split()}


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

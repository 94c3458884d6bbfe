"""The names of DeepSpeed's classes that the adapter does not follow. compat/overrides.py refuses their replacement.

tests/differential finds every name that DeepSpeed's own code uses, and checks that it is followed or listed here.
"""

_SCHEDULE = "For an order of your own, give stagewise.Pipeline an sw.Schedule. For your own step, use its run()."
_UPDATE = (
    "Use the configuration's gradient_clipping, and assign to engine.optimizer. To work on the gradients yourself, use "
    "stagewise.Pipeline's forward_backward(), on_ranks() and optimizer_step()."
)
_CHECKPOINTS = "Keep your own state in client_state, or wrap save_checkpoint and load_checkpoint."
_SETTINGS = "Use the configuration, or the options of stagewise.Pipeline."
_PLACEMENT = "Build a new PipelineModule with the layers and the topology that you want, and initialize that."
_RATES = "Give the scheduler's constructor other arguments, or override get_lr and get_mom."

ENGINE_UNUSED = {
    """_change_recovery_script_permissions checkpoint_engine checkpoint_mp_rank _checkpoint_tag_validation
    checkpoint_tag_validation_enabled checkpoint_tag_validation_fail _commit_decoupled_checkpoint
    _common_checkpoint_state _configure_checkpointing _copy_recovery_script _create_checkpoint_file
    _create_zero_checkpoint_files _get_all_ckpt_names _get_all_zero_checkpoint_names
    _get_all_zero_checkpoint_state_dicts _get_all_zero_checkpoints _get_buffer_names _get_ckpt_name
    _get_expert_ckpt_name _get_mp_rank_zero_checkpoint_names _get_non_moe_state_dict _get_optimizer_ckpt_name
    _get_param_fragment_func _get_param_shape_func _get_rank_zero_ckpt_name _get_shared_params _get_zero_ckpt_name
    _get_zero_ckpt_prefix _get_zero_frozen_param_attributes _get_zero_param_shapes _load_checkpoint
    load_module_state_dict load_universal_checkpoint _load_universal_checkpoint_buffers _load_zero_checkpoint
    loaded_checkpoint_dp_world_size module_state_dict _optimizer_has_ckpt_event_epilogue
    _optimizer_has_ckpt_event_prologue _restore_frozen_param_fragment _save_checkpoint _save_moe_checkpoint
    save_non_zero_checkpoint save_zero_checkpoint _save_zero_checkpoint use_node_local_storage _write_latest_tag
    zero_elastic_checkpoint""": _CHECKPOINTS,
    """DTYPE_TO_ID ID_TO_DTYPE _INSTRUCTION_MAP _active_phase _aggregate_total_loss _allocate_buffer
    _allocate_or_extend_buffers _allocate_zeros backward _backward_epilogue _backward_post_hook _backward_prologue
    _backward_prologue_per_tensor _bcast_pipe_scalar _create_module_forward_post_hook _create_module_forward_pre_hook
    _downstream_stage _exec_backward_pass _exec_commit_p2p _exec_forward_pass _exec_load_micro_batch
    _exec_optimizer_step _exec_recv_activations _exec_recv_grads _exec_reduce_grads _exec_reduce_tied_grads
    _exec_schedule _exec_send_activations _exec_send_grads _first_send _force_grad_boundary forward _forward_epilogue
    _forward_prologue _inference_schedule is_first_stage _is_gradient_accumulation_boundary
    is_gradient_accumulation_boundary _is_last_rank is_last_stage _is_loss_stage _is_zenflow_update_boundary
    _loss_stage_global_rank _manual_backward_expected module_forward_post_hook module_forward_pre_hook next_stage
    _p2p_ops _phase _phase1_buffer prev_stage _queue_p2p _recv_specs _recv_tensor_meta _reduce_outputs
    _release_deepcompile_compiled_backward_state _reserve_pipe_buffers _running_engine_backward
    _running_engine_backward_count _running_engine_backward_lock _scale_loss_by_gas _send_tensor_meta _train_schedule
    _unmanaged_backward_count _upstream_stage""": _SCHEDULE,
    """all_gather_scalar allreduce_and_copy allreduce_bucket allreduce_gradients allreduce_no_retain _bf16_reduce_grads
    _broadcast_model buffered_allreduce_fallback clip_fp32_gradients _configure_basic_optimizer
    _configure_bf16_optimizer _configure_fp16_optimizer _configure_zero_optimizer enable_backward_allreduce
    gradient_average gradient_clipping pipeline_enable_backward_allreduce _reduce_autoep_folding_tp_replicated_gradients
    _reduce_expert_gradients _reduce_non_expert_gradients _scheduler_from_config sparse_all_gather sparse_allreduce
    sparse_allreduce_bucket sparse_allreduce_no_retain _take_model_step zero_grad
    zero_multi_rank_bucket_allreduce""": _UPDATE,
    """aio_config _apply_autotp_partitioning _assert_valid_mixed_precision_config auto_update _autoep_dw_stagings
    _autoep_folding_spec _autoep_sequence_parallel_world_size _autoep_zero3_param_converter
    _autoep_zero_optimizer_param_families autotp_size autotuning_enabled autotuning_model_info
    autotuning_model_info_path autotuning_profile_model_info autotuning_start_profile_step
    bf16_master_weights_and_gradients bf16_optimizer_states bfloat16_enabled _build_data_iter _cast_inputs_half
    _cast_module_mixed_precision _check_autotp_frozen_replicated_params _check_for_duplicates
    _check_fused_linear_vocab_parallel_loss _cleanup_deepcompile_native compile_autosp compile_autotp _compile_kwargs
    _compile_mode compile_zero_optimization_stage _compute_replicated_kv_gradient_is_local _config
    _configure_autoep_folding_optimizer_gradient_reduction _configure_distributed_model _configure_expert_parallel
    _configure_quantization _configure_random_ltd_scheduler _configure_tensor_parallel _configure_tensor_parallel_states
    _configure_with_arguments _configure_zenflow cpuadam_cores_perc curriculum_learning_enabled data_efficiency_config
    data_parallel_group data_sampling_config dataloader_drop_last _deactivate_deepcompile _deepcompile_active
    _deepcompile_dynamo_config_restore deepspeed_io dist_backend _do_args_sanity_check _do_optimizer_sanity_check
    _do_sanity_check dump_state dynamic_loss_scale dynamic_loss_scale_args engine_timers expert_data_parallel_group
    expert_parallel_group first_dataloader_check flatten flops_profiler flops_profiler_enabled
    flops_profiler_profile_step flops_profiler_recompute_fwd_factor fp16_auto_cast fp16_enabled
    fp16_master_weights_and_gradients gate_modules get_autosp_backend get_autotp_backend get_data_types
    get_deepcompile_backend get_deepspeed_compile_backend _get_gradients_for_reduction _get_model_parameters get_mom
    get_optimizer_configuration _get_optimizer_loss_scale _get_optimizer_param gradient_accumulation_steps
    gradient_predivide_factor has_moe_layers initial_dynamic_scale _inside_coalesce_grad_reduction inside_no_sync_ctxt
    _is_compiled _is_compiled_autograd_enabled is_deepcompile_active is_deepcompile_enabled
    is_first_weights_partition_group is_iterable_style_dataset is_map_style_dataset is_model_parallel
    _is_same_process_group is_sanity_checks_enabled _is_supported_optimizer _keeps_params_in_fp32 launch_compile_passes
    local_all_to_all_group log_level loss_scale managed_gradient_accumulation memory_breakdown _mixed_precision_dtypes
    moe_layers monitor _muon_param_groups num_experts _optimized_linear_offload_setup optimizer_legacy_fusion
    optimizer_name optimizer_params overlap_step param_names _partition_autoep_zero3_experts pipeline_parallelism
    postscale_gradients random_ltd_config random_ltd_enabled random_ltd_scheduler _reentrant_activation_checkpointing
    register_compile_pass _release_deepcompile_dynamo_config _replicated_kv_boundaries _replicated_kv_gradient_is_local
    _replicated_kv_reducers _replicated_kv_window _replicated_kv_window_defer _report_progress
    _resolve_zero3_param_placement _running_engine_step scheduler_name scheduler_params seq_data_parallel_group
    seq_dp_world_size sequence_parallel_size _set_client_model _set_deepcompile_active _set_distributed_vars
    _set_zero_group_parallelism _start_timers _stop_timers super_offload _supported_optims tensor_parallel_config timers
    torch_autocast_dtype torch_autocast_enabled torch_autocast_lower_precision_safe_modules torch_autocast_z0_gradscaler
    tput_log tput_timer train_micro_batch_size_per_gpu unflatten uses_parallelization_pass_only using_bf16_optimizer
    _validate_zero3_moe_compatibility wall_clock_breakdown _warn_listed_params_not_kept zenflow zenflow_config
    zero_allgather_bucket_size zero_allgather_sequential zero_allow_untested_optimizer zero_compute_grad_norm
    zero_contiguous_gradients zero_cpu_offload zero_force_ds_cpu_optimizer zero_hpz_partition_size
    zero_ignore_unused_parameters zero_legacy_stage1 zero_log_trace_cache_warnings zero_max_live_parameters
    zero_max_reuse_distance zero_model_persistence_threshold zero_module_granularity_threshold
    zero_nvme_offload_optimizer zero_offload_optimizer zero_offload_param zero_optimization
    zero_optimization_partition_gradients zero_optimization_partition_weights zero_optimization_stage zero_overlap_comm
    zero_param_persistence_threshold zero_parameter_alignment zero_partial_offload zero_prefetch_bucket_size
    zero_quantized_gradients zero_quantized_nontrainable_weights zero_quantized_weights zero_reduce_bucket_size
    zero_reduce_scatter zero_retain_gpu_grad_partition_until_step zero_round_robin_gradients
    zero_save_muon_momentum_buffer_in_memory zero_sub_group_size zero_use_cpu_optimizer""": _SETTINGS,
}
ENGINE_FIXED = {
    """device dp_world_size global_rank grid is_data_parallel is_pipe_parallel local_rank module mp_world_size mpu
    num_stages stage_id""": _PLACEMENT,
    "config micro_batch_size": _SETTINGS,
}

MODULE_UNUSED = {
    "ckpt_layer_path ckpt_layer_path_list _get_frozen_parameter_names load_state_dir save_state_dict": _CHECKPOINTS,
    "get_tied_weights_and_groups _index_tied_modules _recursive_getattr tied_comms tied_weight_attrs": (
        "Use TiedLayerSpec, or stagewise.Pipeline, which ties every parameter that appears twice."
    ),
    """is_checkpointable_results is_checkpointable_results_interval phase_checkpointable
    _precompute_checkpointable_values""": "Override _is_checkpointable.",
}
MODULE_FIXED = {"_grid tied_modules": _PLACEMENT}

GRID_UNUSED = {
    """_build_p2p_groups dp_groups dp_proc_group ds_model_proc_group ds_model_rank ds_model_world_size
    get_data_parallel_group get_data_parallel_group_ranks get_data_parallel_id get_data_parallel_rank
    get_data_parallel_world_size get_global_rank get_model_parallel_group get_model_parallel_rank
    get_model_parallel_world_size get_pipe_parallel_group get_pipe_parallel_rank get_pipe_parallel_world_size
    get_pipeline_model_parallel_rank get_pipeline_model_parallel_world_size get_slice_parallel_group
    get_slice_parallel_rank get_slice_parallel_world_size get_stage_id get_tensor_model_parallel_rank
    get_tensor_model_parallel_world_size _is_grid_valid model_groups p2p_groups pipe_groups pp_proc_group
    slice_proc_group""": _PLACEMENT,
}
GRID_FIXED = {
    """data_parallel_id data_parallel_size dp dp_group global_rank is_first_stage is_last_stage model_parallel_size mp
    pipe_parallel_size pp pp_group slice_parallel_size stage_id _topo tp world_size""": _PLACEMENT,
}

SCHEDULER_UNUSED = {
    """_continuous_interval _get_cycle_lr _get_cycle_mom _get_decay_lr _get_decay_mom _get_increase _initialize_cycle
    _initialize_lr _initialize_momentum interval_fn skip_lr_decay skip_mom_decay _staircase_interval step_ratio
    total_size""": _RATES,
}

WRAPPER_UNUSED = {"custom_loss_scaler dynamic_loss_scale external_loss_scale loss_scaler": _SETTINGS}
WRAPPER_FIXED = {"clip_grad cur_scale loss_scale optimizer": _SETTINGS}
KERNEL_UNUSED = {
    """adam_w_mode ds_opt_adam eps_mode fp32_optimizer_states fused_lamb_cuda multi_tensor_adam
    multi_tensor_lion""": "Give the optimizer's constructor other arguments, or override step.",
}

"""The names in the originals' classes that the adapters do not follow, in the form that `Guard` takes.

They are those of PyTorch 2.13 and of PiPPy. The tests compare them with those classes.
"""

OWN_ORDER = "Give your own order of actions as stagewise.Pipeline(model, schedule=stagewise.Schedule(orders))."
_RUNTIME = "Stagewise runs and sends the microbatches. Hook the stage's module, or use stagewise.Pipeline(model)."

SCHEDULE_UNUSED = {
    """_add_bubbles_to_actions _calculate_single_rank_operations _comp_type_to_function_map _get_pipeline_order
    _load_csv _prepare_schedule_with_comms _step_microbatches _validate_and_set_stage_mapping microbatches_per_round
    number_of_rounds pipeline_order pipeline_order_with_comms register_custom_function stage_index_to_group_rank
    step_microbatches""": OWN_ORDER,
    """_internal_losses _maybe_compute_loss _maybe_get_loss _should_compute_loss _update_losses""": (
        "Override _compute_loss, or give stagewise.Pipeline a loss_fn."
    ),
    """_assert_unsharded _check_inputs _initialize_pp_stages _initialize_stage _initialize_stages _pipe_info
    _validate_adjacent_stage_communication _warmup_p2p""": _RUNTIME,
}
SCHEDULE_FIXED = {"_n_microbatches _stage _stages": "Make a new schedule."}

STAGE_UNUSED = {
    """backward_maybe_with_nosync backward_one_chunk backward_weight_one_chunk clear_runtime_states dw_builder
    forward_maybe_with_nosync forward_one_chunk get_bwd_recv_ops get_bwd_send_ops get_fwd_recv_ops get_fwd_send_ops
    get_local_bwd_output output_chunks set_local_bwd_input set_local_fwd_input _check_chunk_id _get_recv_ops
    _map_tensor_from_recv_info _retrieve_recv_activations _retrieve_recv_grads""": _RUNTIME,
    """act_send_info args_recv_info find_dst_rank get_stage_index_of_submod grad_recv_info grad_send_info is_first
    is_last stage_index_to_group_rank _create_act_recv_buffers _create_act_recv_info _create_act_send_info
    _create_grad_recv_info _create_grad_send_info _get_grad_send_meta _get_init_p2p_neighbors_ops _get_output_node
    _is_same_rank _resolve_peer_global_rank _setup_backward_recv_info _setup_forward_recv_info
    _setup_forward_send_info""": (
        "Route values between stages with a stagewise.Graph, and place them with a stagewise.Schedule."
    ),
    """_backward_metadata_inference _compute_input_grads _compute_outputs _forward_metadata_inference
    _ones_from_metadata _post_metadata_inference_cleanup _prepare_backward_infra _prepare_forward_infra _recv_meta
    _send_meta _to_tensor _validate_inferred_metadata _validate_stage_tensors _warmup_backward_result
    _warmup_forward_vote""": "Leave it out: stagewise.Pipeline sends the shapes with every microbatch.",
    "perform_reduce_grad scale_grads _configure_data_parallel_mode": (
        "Pass scale_grads=False and change the gradients after the step, or use stagewise.Pipeline(replicas=...)."
    ),
    "_move_ops_to_device _move_submod_to_device": "Give the stage its device, or stagewise.Pipeline device=.",
}
STAGE_FIXED = {"device group group_rank group_size num_stages pipe_info stage_index": "Make a new stage."}

PIPE_UNUSED = {
    """executor has_loss_and_backward loss_spec pipe_info _from_traced _number_and_count_forward_stages
    _trace_with_export""": "Give a split_policy, or export the model yourself and pass it to stagewise.Pipeline.",
}
PIPE_FIXED = {"num_stages split_gm": "Change the modules within split_gm, or use stagewise.Pipeline(model, split=...)."}

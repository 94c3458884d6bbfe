"""What the adapter does about each name that DeepSpeed's code uses, where it does not refuse a replacement.

CALLED     methods that the adapter calls on the object, so that an override takes effect
READ       attributes that the adapter reads whenever DeepSpeed does
NO_EFFECT  attributes that DeepSpeed overwrites before it reads them, or that only concern its buffers and its log

programs/deepspeed_overrides.py tries them, and differential/test_deepspeed.py checks that none is missing.
"""

CALLED = {
    "engine": """compile _configure_lr_scheduler _configure_optimizer eval_batch get_lr load_checkpoint _next_batch
        save_checkpoint set_dataiterator set_dataloader steps_per_print train_batch train_batch_size""",
    "module": """activate_phase _build compile _count_layer_params _find_layer_type forward get_additional_losses
        _is_checkpointable mpu _partition_layers _set_bounds stage_owner _synchronize_tied_weights""",
    "grid": "stage_to_global",
    "topology": """filter_match get_axis_comm_lists get_axis_list get_axis_names get_coord get_dim get_rank
        get_rank_repr world_size""",
    "scheduler": "_get_gamma get_lr get_lr_ratio get_mom _get_scale_factor load_state_dict state_dict step",
    "spec": "build",
}
READ = {
    "engine": """agg_additional_losses agg_train_loss basic_optimizer batch_fn client_lr_scheduler client_optimizer
        communication_data_type data_iterator global_samples global_steps is_compiled lr_scheduler micro_batches
        optimizer skipped_steps training_dataloader""",
    "module": """activation_checkpoint_func activation_checkpoint_interval base_seed checkpointable_layers forward_funcs
        global_rank _layer_specs _local_start _local_stop loss_fn micro_offset _num_layers num_stages parts phase_bounds
        phase_funcs seed_fn seed_layers stage_id _topo""",
    "topology": "axes dims mapping ProcessCoord",
    "scheduler": """cos_min_ratio cycle_momentum decay_lr_rate decay_mom_rate decay_step_size delta_lrs
        first_stair_count first_step_size inverse_log_warm_up last_batch_iteration _last_lr max_lrs max_moms min_lr
        min_lrs min_moms optimizer org_lrs second_stair_count second_step_size staircase step_rate step_size
        total_num_steps warmup_min_ratio warmup_num_steps warmup_type""",
    "spec": "forward_fn key module_args module_kwargs tied_weight_attr typename",
}
NO_EFFECT = {
    "engine": """collate_fn _compute_loss _curr_ckpt_path dont_change_device dp_group_loss dynamic_shape
        eval_return_logits _exec_instr first_output_send fwd_outputs grad_layer _grad_layer_buf
        grad_partition_grad_layer_meta_cache has_attention_mask has_bool_tensors is_grad_partitioned
        is_pipe_partitioned loss mesh_device meta_buffer micro_steps num_pipe_buffers outputs pipe_buffers
        pipe_partition_grad_meta_cache pipe_partition_input_meta_cache pipe_partition_output_meta_cache pipe_recv_buf
        losses summary_events _support_torch_style_backward total_additional_losses total_loss training_data
        warn_unscaled_loss""",
    "module": "curr_layer dynamic_shape fwd_map local_rank world_group world_size",
    "spec": "global_rank",
}


def names(table, kind):
    return set(table.get(kind, "").split())

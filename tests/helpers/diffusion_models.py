"""Tiny diffusers models, with a batch for each."""

import diffusers
import peft
import torch
import torch.nn.functional as F

from stagewise.model.state import absent


def flux():
    sizes = {"attention_head_dim": 8, "num_attention_heads": 2, "joint_attention_dim": 12, "pooled_projection_dim": 6}
    layers = {"num_layers": 2, "num_single_layers": 2}
    return diffusers.FluxTransformer2DModel(in_channels=4, axes_dims_rope=(2, 2, 4), **sizes, **layers)


def flux_batch(rows=4, patches=6, words=5):
    """The two tables of positions have no batch dimension."""
    return {
        "hidden_states": torch.randn(rows, patches, 4),
        "encoder_hidden_states": torch.randn(rows, words, 12),
        "pooled_projections": torch.randn(rows, 6),
        "timestep": torch.rand(rows),
        "img_ids": torch.randint(8, (patches, 3)).to(torch.get_default_dtype()),
        "txt_ids": torch.zeros(words, 3),
    }, torch.randn(rows, patches, 4)


def unet():
    return diffusers.UNet2DConditionModel(
        sample_size=8,
        block_out_channels=(8, 16),
        layers_per_block=1,
        down_block_types=("CrossAttnDownBlock2D", "DownBlock2D"),
        up_block_types=("UpBlock2D", "CrossAttnUpBlock2D"),
        cross_attention_dim=12,
        attention_head_dim=2,
        norm_num_groups=2,
    )


def unet_batch(rows=4):
    return {
        "sample": torch.randn(rows, 4, 8, 8),
        "timestep": torch.randint(1000, (rows,)),
        "encoder_hidden_states": torch.randn(rows, 5, 12),
    }, torch.randn(rows, 4, 8, 8)


MODELS = {"flux": (flux, flux_batch), "unet": (unet, unet_batch)}


def lora(**settings):
    """Alpha differs from the rank, so that a loader that guesses it gives other outputs."""
    return peft.LoraConfig(**{"r": 2, "lora_alpha": 6, "target_modules": ["to_q", "to_v", "to_out.0"]} | settings)


def loss_fn(output, target):
    return F.mse_loss(output.sample, target)


def held_weights(modules, optimizer):
    """For `on_ranks`: the names of the weights whose data the worker has."""
    return [name for name, weight in modules.named_parameters() if not absent.is_absent(weight)]

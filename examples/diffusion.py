"""Train a LoRA adapter for a Flux transformer that no process holds whole, and save it for diffusers.

python examples/diffusion.py tuned [the transformer folder of a Flux pipeline]

Without the second argument, a tiny model with random weights stands in. The data is made up too: real latents come from
the pipeline's VAE, and real embeddings of the prompts from its text encoders.
"""

import sys
from pathlib import Path

import torch
import torch.nn.functional as F
from diffusers import FluxTransformer2DModel
from peft import LoraConfig

import stagewise as sw

torch.manual_seed(0)
output = Path(sys.argv[1])
if len(sys.argv) > 2:
    folder = Path(sys.argv[2])
else:
    folder = output / "base"
    sizes = {"attention_head_dim": 16, "num_attention_heads": 2, "joint_attention_dim": 16, "pooled_projection_dim": 8}
    tiny = FluxTransformer2DModel(in_channels=4, num_layers=2, num_single_layers=2, axes_dims_rope=(4, 6, 6), **sizes)
    tiny.save_pretrained(folder)

with torch.device("meta"):
    model = FluxTransformer2DModel.from_config(FluxTransformer2DModel.load_config(folder))
model.add_adapter(LoraConfig(r=4, lora_alpha=8, target_modules=["to_q", "to_k", "to_v", "to_out.0", "proj_out"]))

rows, side, words, config = 8, 4, 6, model.config
latents = torch.randn(config.in_channels).expand(rows, side * side, -1)
conditions = {
    "encoder_hidden_states": torch.randn(rows, words, config.joint_attention_dim),
    "pooled_projections": torch.randn(rows, config.pooled_projection_dim),
    "guidance": torch.ones(rows) if config.guidance_embeds else None,
    # The positions are the same for all rows, and have no batch dimension.
    "img_ids": sw.Whole(torch.cartesian_prod(torch.zeros(1), torch.arange(float(side)), torch.arange(float(side)))),
    "txt_ids": sw.Whole(torch.zeros(words, 3)),
}

with sw.Pipeline(
    model,
    weights=folder,
    microbatches=2,
    loss_fn=lambda prediction, velocity: F.mse_loss(prediction.sample, velocity),
    optimizer=lambda p: torch.optim.AdamW(p, lr=1e-2),
) as pipe:
    for _ in range(12):
        # Flow matching: from a point between the latents and noise, predict the direction towards the noise.
        noise, time = torch.randn(latents.shape), torch.rand(rows)
        noisy = torch.lerp(latents, noise, time.view(-1, 1, 1))
        print(f"loss {pipe.train_step(noisy, timestep=time, **conditions, target=noise - latents).loss:.3f}")
    print(pipe.plan)
    pipe.save_pretrained(output)  # for FluxPipeline.load_lora_weights

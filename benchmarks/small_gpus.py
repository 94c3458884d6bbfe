"""What each means of saving memory does to a GPU's peak, and ESTIMATES for large models on cards of 24 GiB.

    python tests/helpers/simulated_cuda python benchmarks/small_gpus.py peaks    # or on a GPU, without the simulation
    python benchmarks/small_gpus.py estimates

`peaks` trains a small Llama as one stage on one device, and gives the peak of a step beside the plan's.
"""

import argparse
import dataclasses
import functools
import gc
import tempfile
from unittest import mock

import diffusers
import peft
import torch
import transformers

import stagewise as sw
from stagewise.runtime.autograd import output_layer

ADAMW = functools.partial(torch.optim.AdamW, lr=1e-5, fused=True)
SMALL = {"vocab_size": 16384, "hidden_size": 256, "intermediate_size": 896, "num_hidden_layers": 12}
LLAMA_8B = {"vocab_size": 128256, "hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32}
LLAMA_70B = {"vocab_size": 128256, "hidden_size": 8192, "intermediate_size": 28672, "num_hidden_layers": 80}
MEANS = {  # each row changes only what its name says, compared with the first row of its kind
    "full, float32 weights": {"dtype": torch.float32},
    "full, bf16 weights with masters": {},
    "  with whole logits": {"whole_logits": True},
    '  recompute="always"': {"recompute": "always"},
    '  recompute="offload"': {"recompute": "offload"},
    '  offload="optimizer"': {"offload": "optimizer"},
    "LoRA, bf16 base": {"lora": True},
    '  LoRA, recompute="always"': {"lora": True, "recompute": "always"},
    '  int8 base (torchao), recompute="always"': {"lora": True, "int8": True, "recompute": "always"},
    '  offload="frozen"': {"lora": True, "offload": "frozen"},
    '  offload="frozen", recompute="always"': {"lora": True, "offload": "frozen", "recompute": "always"},
    '  int8 base, offload="all", recompute="always"': {
        "lora": True,
        "int8": True,
        "offload": "all",
        "recompute": "always",
    },
}


def llama(sizes, dtype=torch.bfloat16):
    heads = {
        "num_attention_heads": sizes["hidden_size"] // 128,
        "num_key_value_heads": min(8, sizes["hidden_size"] // 128),
    }
    config = transformers.LlamaConfig(**sizes, **heads, max_position_embeddings=8192, use_cache=False)
    return transformers.AutoModelForCausalLM.from_config(config, dtype=dtype)


def with_lora(model, targets="all-linear"):
    return peft.get_peft_model(model, peft.LoraConfig(r=16, target_modules=targets))


def in_int8(model):
    from torchao.quantization import Int8WeightOnlyConfig

    with tempfile.TemporaryDirectory() as folder:
        model.save_pretrained(folder)
        settings = transformers.TorchAoConfig(Int8WeightOnlyConfig())
        return type(model).from_pretrained(folder, quantization_config=settings, device_map="cpu").train()


def peak(dtype=torch.bfloat16, lora=False, int8=False, whole_logits=False, **options):
    """Return the counted and the planned bytes of the second step."""
    model = llama(SMALL, dtype)
    model = in_int8(model) if int8 else model
    model = with_lora(model) if lora else model
    ids = torch.randint(SMALL["vocab_size"], (16, 256))
    options |= {"ranks": 1, "microbatches": 4, "schedule": "gpipe", "precision": "bf16", "launch": "inline"}
    smallest = float("inf") if whole_logits else output_layer.SMALLEST
    gc.collect()
    workspaces = torch.cuda.memory_allocated()
    with mock.patch.object(output_layer, "SMALLEST", smallest):
        with sw.Pipeline(model, optimizer=ADAMW, device="cuda", **options) as pipe:
            pipe.train_step(input_ids=ids, labels=ids)
            torch.cuda.reset_peak_memory_stats()
            pipe.train_step(input_ids=ids, labels=ids)
            return torch.cuda.max_memory_allocated() - workspaces, pipe.plan.predicted.memory[0].total


def peaks():
    print(f"{'':50}{'counted, MiB':>14}{'planned, MiB':>14}")
    for name, options in MEANS.items():
        counted, planned = peak(**options)
        print(f"{name:50}{counted / 2**20:14.0f}{planned / 2**20:14.0f}", flush=True)


def tokens(rows, length):
    ids = torch.zeros(rows, length, dtype=torch.long, device="cpu")
    return {"input_ids": ids, "labels": ids}


def full_8b():
    return llama(LLAMA_8B), tokens(32, 2048), {"ranks": 4, "microbatches": 32}


def qlora_70b():
    model = llama(LLAMA_70B)
    settings = {"bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True, "bnb_4bit_compute_dtype": "bfloat16"}
    config = transformers.BitsAndBytesConfig(load_in_4bit=True, **settings)
    quantizer = transformers.quantizers.AutoHfQuantizer.from_config(config)
    quantizer.preprocess_model(model, device_map=None)
    quantizer.postprocess_model(model)
    return with_lora(model), tokens(16, 2048), {"ranks": 2, "microbatches": 16}


def lora_wan_14b():
    """Wan 2.1's transformer, on the latents of 33 frames of 480 by 832 pixels, which are 14,040 tokens."""
    model = diffusers.WanTransformer3DModel().to(torch.bfloat16).requires_grad_(False)
    model.add_adapter(peft.LoraConfig(r=16, target_modules=["to_q", "to_k", "to_v", "to_out.0"]))
    latents, text = torch.empty(8, 16, 9, 60, 104), torch.empty(8, 512, 4096)
    example = {"hidden_states": latents, "timestep": torch.empty(8), "encoder_hidden_states": text, "target": latents}
    options = {"ranks": 2, "microbatches": 8}
    return model, example, options | {"loss_fn": lambda output, target: (output.sample - target).square().mean()}


def estimates():
    hardware = dataclasses.replace(sw.Hardware.named("RTX4090"), host_memory="128GiB")
    for job in (full_8b, qlora_70b, lora_wan_14b):
        with torch.device("meta"):
            model, example, options = job()
        plan = sw.make_plan(model, example, hardware=hardware, optimizer=ADAMW, precision="bf16", **options)
        print(f"\n{job.__name__}: offload={plan.offload!r}, recompute={plan.recompute}\n{plan}", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("figures", choices=["peaks", "estimates"])
    transformers.logging.disable_progress_bar()
    {"peaks": peaks, "estimates": estimates}[parser.parse_args().figures]()

"""Fine-tune a Hugging Face model that no process holds whole, then generate with it and save it.

python examples/finetune.py tuned
"""

import sys
from pydoc_data.topics import topics

import torch
from huggingface_hub import snapshot_download
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

import stagewise as sw

folder = snapshot_download("distilbert/distilgpt2", allow_patterns=["*.json", "merges.txt", "model.safetensors"])
tokenizer = AutoTokenizer.from_pretrained(folder)
tokenizer.pad_token = tokenizer.eos_token
with torch.device("meta"):
    model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(folder))

batch = tokenizer(
    [line for line in topics["truth"].splitlines() if len(line) > 30][:2], padding=True, return_tensors="pt"
)
batch["labels"] = batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)

with sw.Pipeline(model, weights=folder, microbatches=2, optimizer=lambda p: torch.optim.AdamW(p, lr=1e-4)) as pipe:
    for _ in range(3):
        print(f"loss {pipe.train_step(**batch).loss:.3f}")
    print(pipe.plan)
    print(tokenizer.decode(pipe.generate(**tokenizer("Any object can", return_tensors="pt"), max_new_tokens=8)[0]))
    pipe.save_pretrained(sys.argv[1])
tokenizer.save_pretrained(sys.argv[1])

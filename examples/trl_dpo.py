"""Direct preference optimization with TRL and LoRA. The reference is the same pipeline with the adapter off.

python examples/trl_dpo.py adapter
"""

import sys

from datasets import Dataset
from peft import LoraConfig
from trl import DPOConfig, DPOTrainer

from stagewise.integrations.transformers import pipelined

PREFERENCES = [
    {"prompt": "The capital of France is", "chosen": " Paris.", "rejected": " a kind of cheese."},
    {"prompt": "Two plus two makes", "chosen": " four.", "rejected": " a banana."},
    {"prompt": "Water freezes when it is", "chosen": " cold enough.", "rejected": " angry."},
    {"prompt": "A week has", "chosen": " seven days.", "rejected": " nine legs and a tail."},
]

args = DPOConfig(
    sys.argv[1],
    max_steps=4,
    per_device_train_batch_size=1,
    gradient_accumulation_steps=4,
    learning_rate=5e-3,
    logging_steps=1,
    save_strategy="no",
    bf16=False,
)
lora = LoraConfig(r=8, target_modules=["c_attn"], fan_in_fan_out=True)
trainer = pipelined(DPOTrainer)(
    "distilbert/distilgpt2", args=args, train_dataset=Dataset.from_list(PREFERENCES), peft_config=lora
)
trainer.train()
trainer.save_model()

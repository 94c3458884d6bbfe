"""Supervised fine-tuning with TRL. The model is given by name, so no process holds it whole.

python examples/trl_sft.py tuned
torchrun --nproc-per-node 2 examples/trl_sft.py tuned
"""

import sys
from pydoc_data.topics import topics

from datasets import Dataset
from trl import SFTConfig, SFTTrainer

from stagewise.integrations.transformers import pipelined

lines = [line for line in topics["truth"].splitlines() if len(line) > 30]
args = SFTConfig(
    sys.argv[1],
    max_steps=4,
    per_device_train_batch_size=1,
    gradient_accumulation_steps=4,  # these batches are the microbatches
    learning_rate=2e-4,
    logging_steps=1,
    save_strategy="no",
    bf16=False,
)
trainer = pipelined(SFTTrainer)("distilbert/distilgpt2", args, train_dataset=Dataset.from_dict({"text": lines[:4]}))
trainer.train()
trainer.save_model()
print(trainer.pipe.plan)

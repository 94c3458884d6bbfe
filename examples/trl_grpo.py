"""Reinforcement learning with TRL's GRPO, which rewards short words. The pipeline generates the completions too.

python examples/trl_grpo.py tuned
"""

import sys

from datasets import Dataset
from trl import GRPOConfig, GRPOTrainer

from stagewise.integrations.transformers import pipelined


def brevity(completions, **_):
    return [-len(completion) / 10 for completion in completions]


args = GRPOConfig(
    sys.argv[1],
    max_steps=3,
    per_device_train_batch_size=2,
    gradient_accumulation_steps=4,
    num_generations=4,
    max_completion_length=6,
    learning_rate=1e-4,
    logging_steps=1,
    save_strategy="no",
    bf16=False,
)
prompts = Dataset.from_dict({"prompt": ["Once upon a time", "The weather today is"]})
trainer = pipelined(GRPOTrainer)("distilbert/distilgpt2", brevity, args, train_dataset=prompts)
trainer.train()
trainer.save_model()

"""Direct preference optimization of a small language model, beside the same steps in plain PyTorch.

The batch has all chosen answers and then all rejected ones, so the loss pairs rows of different microbatches.
It is written as it would be without a pipeline.

python examples/dpo.py
"""

import torch
import torch.nn.functional as F
from transformers import AutoModelForCausalLM, AutoTokenizer

import stagewise as sw

NAME, BETA = "distilbert/distilgpt2", 0.1
PREFERENCES = [
    ("The capital of France is", " Paris.", " a kind of cheese."),
    ("Two plus two makes", " four.", " a banana."),
    ("Water freezes when it is", " cold enough.", " angry."),
    ("A week has", " seven days.", " nine legs and a tail."),
]


def answer_log_probabilities(logits, labels):
    """Return the log-probability of each row's answer. Other positions have the label -100."""
    return -F.cross_entropy(logits[:, :-1].transpose(1, 2), labels[:, 1:], reduction="none").sum(1)


def dpo_loss(output, target):
    gains = answer_log_probabilities(output.logits, target["labels"]) - target["reference"]
    chosen, rejected = gains.chunk(2)
    return -F.logsigmoid(BETA * (chosen - rejected)).mean()


def make_optimizer(parameters):
    return torch.optim.SGD(parameters, lr=2e-3)


tokenizer = AutoTokenizer.from_pretrained(NAME)
tokenizer.pad_token = tokenizer.eos_token
model = AutoModelForCausalLM.from_pretrained(NAME, attn_pdrop=0.0, embd_pdrop=0.0, resid_pdrop=0.0)

prompts, chosen, rejected = zip(*PREFERENCES, strict=True)
texts = [prompt + answer for prompt, answer in zip(prompts * 2, chosen + rejected, strict=True)]
inputs = tokenizer(texts, padding=True, return_tensors="pt")
labels = inputs["input_ids"].masked_fill(inputs["attention_mask"] == 0, -100)
for row, prompt in enumerate(prompts * 2):
    labels[row, : len(tokenizer(prompt)["input_ids"])] = -100
with torch.no_grad():
    target = {"labels": labels, "reference": answer_log_probabilities(model(**inputs).logits, labels)}

with sw.Pipeline(model, microbatches=4, loss_fn=dpo_loss, optimizer=make_optimizer) as pipe:
    optimizer = make_optimizer(model.parameters())  # the pipeline trains a copy, so this is a run of its own
    for _ in range(4):
        loss = pipe.train_step(**inputs, target=target).loss
        plain = dpo_loss(model(**inputs), target)
        plain.backward()
        optimizer.step()
        optimizer.zero_grad()
        print(f"loss {loss:.5f} plain {plain.item():.5f}")
    print(pipe.plan)

"""Train an embedding model with in-batch negatives, beside the same steps in plain PyTorch.

Each question is compared with every passage of the batch, and not only with those of its own microbatch. The model
computes that loss itself, with a temperature that it learns.

python examples/embeddings.py
"""

import torch
import torch.nn.functional as F
from torch import nn
from transformers import AutoModel, AutoTokenizer

import stagewise as sw

NAME = "sentence-transformers/all-MiniLM-L6-v2"
PAIRS = [
    ("How do I undo my last commit?", "git reset HEAD~1"),
    ("Which files have I changed?", "git status"),
    ("Who wrote this line?", "git blame notes.txt"),
    ("How do I put my work aside for a moment?", "git stash"),
    ("Which change broke the tests?", "git bisect start"),
    ("How do I get what the others have done?", "git pull"),
    ("How do I copy one change to this branch?", "git cherry-pick"),
    ("How do I mark a release?", "git tag v1.0"),
]


class Retriever(nn.Module):
    def __init__(self):
        super().__init__()
        no_dropout = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
        self.encoder = AutoModel.from_pretrained(NAME, add_pooling_layer=False, **no_dropout)
        self.log_scale = nn.Parameter(torch.tensor(3.0))

    def embed(self, tokens):
        mask = tokens["attention_mask"][..., None]
        return F.normalize((self.encoder(**tokens).last_hidden_state * mask).sum(1) / mask.sum(1), dim=-1)

    def forward(self, questions, passages):
        scores = self.embed(questions) @ self.embed(passages).T * self.log_scale.exp()
        return F.cross_entropy(scores, torch.arange(len(scores), device=scores.device))


def make_optimizer(parameters):
    return torch.optim.SGD(parameters, lr=2e-3)


tokenizer, model = AutoTokenizer.from_pretrained(NAME), Retriever()
questions, passages = (tokenizer(list(texts), padding=True, return_tensors="pt") for texts in zip(*PAIRS, strict=True))

with sw.Pipeline(model, microbatches=4, optimizer=make_optimizer) as pipe:
    optimizer = make_optimizer(model.parameters())  # the pipeline trains a copy, so this is a run of its own
    for _ in range(4):
        loss = pipe.train_step(questions, passages).loss
        plain = model(questions, passages)
        plain.backward()
        optimizer.step()
        optimizer.zero_grad()
        print(f"loss {loss:.5f} plain {plain.item():.5f}")
    print(pipe.plan)

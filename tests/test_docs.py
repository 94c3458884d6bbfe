"""The manual's samples run, its commands parse, and its links lead somewhere."""

import functools
import re
import shlex

import lightning
import pytest
import torch
import transformers as hf
import typer
from grids import llama, padded
from mixtures import language_model
from oracle import mlp, plain, rows, sgd
from processes import TESTS
from torch import nn
from trainers import llama as llama_for_trainers
from trainers import trainer_for

import stagewise as sw
import stagewise.integrations.lightning  # before a test replaces `sw.Pipeline`, which their annotations name
from stagewise.cli.app import app

PAGES = {page.name: page for page in [*TESTS.parent.glob("*.md"), *sorted(TESTS.parent.glob("docs/*.md"))]}
ELSEWHERE = {"compat.md"}  # its samples are parts of whole programs, like those in tests/programs


def samples(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", PAGES[page].read_text(), re.DOTALL | re.MULTILINE)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(4, 8), nn.Linear(8, 4)

    def forward(self, x):
        return self.down(self.up(x).relu())


def given(page, folder):
    """What a page's samples take for granted."""
    (x, y), ids = rows(), padded(8)[0]
    names = {"sw": sw, "torch": torch, "nn": nn, "transformers": hf, "x": x, "y": y, "adamw": torch.optim.AdamW}
    names |= {"Block": Block, "blocks": [Block(), Block()], "head": nn.Linear(4, 4), "loss_fn": nn.MSELoss()}
    if page in ("api.md", "checkpoints.md", "planner.md", "plans.md", "ray.md"):
        names |= {"model": plain(mlp(4)), "optimizer": sgd, "loader": [(x, y)], "held_out": [(x, y)]}
        return names | {"pipe": sw.Pipeline(names["model"], loss_fn=nn.MSELoss(), optimizer=sgd)}
    if page == "experts.md":
        return names | {"mixtral": language_model("mixtral")}
    (model := llama(tied=False)).save_pretrained(folder / "model")
    names |= {"AutoModelForCausalLM": hf.AutoModelForCausalLM, "AutoConfig": hf.AutoConfig, "folder": folder / "model"}
    if page in ("README.md", "trainers.md"):
        sft = trainer_for("sft", folder, max_steps=1, eval_strategy="no")
        sft.processing_class.save_pretrained(folder / "sft")
        model = llama_for_trainers()
        model.config.name_or_path = str(folder / "sft")  # TRL loads the tokenizer from there
        names |= {"SFTTrainer": type(sft), "args": sft.args, "data": sft.train_dataset, "L": lightning}
    config = hf.LlamaConfig(**model.config.to_dict() | {"num_hidden_layers": 32})
    return names | {"model": model, "config": config, "loader": [{"input_ids": ids, "labels": ids}]}


@pytest.mark.parametrize("page", [page for page in PAGES if samples(page, "python") and page not in ELSEWHERE])
def test_python_samples(page, tmp_path, monkeypatch):
    """Inline, on the CPU and uncompiled: other tests start processes and the compiler."""
    real = sw.Pipeline
    quick = {"launch": "inline", "device": "cpu", "compile": False}
    monkeypatch.setattr(sw, "Pipeline", functools.wraps(real)(lambda model, **options: real(model, **options | quick)))
    monkeypatch.chdir(tmp_path)
    torch.set_default_dtype(torch.float32)
    names = given(page, tmp_path)
    for sample in samples(page, "python"):
        exec(compile(sample, page, "exec"), names)


def test_commands_and_their_options_exist():
    commands, seen = typer.main.get_command(app).commands, 0
    for line in (line for page in PAGES for sample in samples(page, "sh") for line in sample.splitlines()):
        if (words := shlex.split(line, comments=True))[:1] == ["stagewise"]:
            known = {name for parameter in commands[words[1]].params for name in parameter.opts}
            flags = [word.partition("=")[0] for word in words[2:] if word.startswith("--")]
            assert set(flags[:1] if words[1] == "launch" else flags) <= known, line
            seen += 1
    assert seen > 5


@pytest.mark.parametrize("page", PAGES)
def test_links(page):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", PAGES[page].read_text()):
        file = PAGES[page].parent / target if target else PAGES[page]
        assert file.exists(), target
        headings = re.findall(r"^#+ (.*)", file.read_text(), re.MULTILINE) if anchor else []
        assert not anchor or anchor in [re.sub(r"[^\w\- ]", "", text.lower()).replace(" ", "-") for text in headings]

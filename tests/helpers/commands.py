"""Run the `stagewise` command in the test's process, and make the small models and data that it needs."""

import json
import sys
from typing import NamedTuple

import pytest
import tokenizers
import torch
import transformers as hf

from stagewise.cli import app

TEMPLATE = (
    "{% for m in messages %}{% if m.role == 'system' %}{{ raise_exception('No system role') }}{% endif %}"
    "[{{ m.role }}]{{ m.content }}</s>{% endfor %}{% if add_generation_prompt %}[assistant]{% endif %}"
)
SIZES = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2, "max_position_embeddings": 64}


class Outcome(NamedTuple):
    """The command's exit status, standard output and standard error."""

    status: int
    out: str
    err: str


def run_here(capsys, *arguments):
    """Run the command with these arguments, and return its `Outcome`."""
    capsys.readouterr()
    with pytest.MonkeyPatch.context() as patch, pytest.raises(SystemExit) as ended:
        patch.setattr(sys, "argv", ["stagewise", *map(str, arguments)])
        app.main()
    return Outcome(ended.value.code, *capsys.readouterr())


def tokenizer(template=None):
    """Return a tokenizer with a token for each byte and one for " y". It has no pad token."""
    alphabet = ["</s>", *sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet()), "Ġy"]
    inner = tokenizers.Tokenizer(tokenizers.models.BPE({token: i for i, token in enumerate(alphabet)}, [("Ġ", "y")]))
    inner.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    inner.decoder = tokenizers.decoders.ByteLevel()
    return hf.PreTrainedTokenizerFast(tokenizer_object=inner, eos_token="</s>", chat_template=template)


def save_model(folder, **settings):
    """Save a tiny Llama and its tokenizer in `folder`, and return the folder. `settings` change the configuration."""
    torch.manual_seed(0)
    config = hf.LlamaConfig(
        vocab_size=258, num_attention_heads=2, bos_token_id=None, eos_token_id=0, **SIZES | settings
    )
    hf.LlamaForCausalLM(config).float().save_pretrained(folder)
    tokenizer(TEMPLATE).save_pretrained(folder)
    return folder


def lines_of(records):
    """Return the records as JSON Lines."""
    return "".join(f"{json.dumps(record, ensure_ascii=False)}\n" for record in records)


def chat(*texts):
    """Return a chat record in which the user and the assistant take turns."""
    return {"messages": [{"role": ("user", "assistant")[i % 2], "content": text} for i, text in enumerate(texts)]}


def metrics(folder):
    """Return the entries of a run's metrics file."""
    return [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]


def loaded(folder):
    """Return the model as transformers itself loads it."""
    return hf.AutoModelForCausalLM.from_pretrained(folder)


def continued(folder, prompt, count):
    """Return the prompt with up to `count` more tokens, as transformers itself generates them."""
    saved_tokenizer = hf.AutoTokenizer.from_pretrained(folder)
    ids = loaded(folder).generate(**saved_tokenizer(prompt, return_tensors="pt"), max_new_tokens=count)
    return saved_tokenizer.decode(ids[0], skip_special_tokens=True)


@torch.no_grad()
def loss_on(name, text):
    """Return the saved model's loss on `text`."""
    ids = hf.AutoTokenizer.from_pretrained(name)(text, return_tensors="pt").input_ids
    return loaded(name)(ids, labels=ids).loss.item()

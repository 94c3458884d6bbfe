"""Dealing, packing, the recipe's options, --config, trackers, `merge`, and `generate` for a file of prompts."""

import copy
import itertools
import json
import random
import re
import shutil
import zipfile

import peft
import pytest
import torch
import transformers as hf
from commands import TEMPLATE, chat, continued, lines_of, loaded, metrics, tokenizer
from mixtures import language_model
from oracle import assert_same
from processes import TESTS, job
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from test_command import FIXED, model, stagewise, train  # noqa: F401

import stagewise as sw
from stagewise.cli.data import packing
from stagewise.cli.tuning.pipeline import DealingPipeline

# ruff: noqa: F811

TEXTS = [{"text": "abcdefghijklmnopqrstuvwxyz"[size % 5 : size]} for size in (26, 7, 5, 19, 12, 8, 22, 6, 14)]


def losses(folder, key="loss"):
    return [row[key] for row in metrics(folder) if key in row]


def plain_losses(folder, texts, rates, clip=1.0, weight_decay=0.0):
    """Train on all the texts at each rate, each text by itself, and return the losses and the model."""
    plain, words, found = loaded(folder), tokenizer(), []
    groups = [{"params": [p for p in plain.parameters() if (p.ndim > 1) == decays]} for decays in (True, False)]
    optimizer = torch.optim.AdamW([groups[0] | {"weight_decay": weight_decay}, groups[1]], weight_decay=0)
    rows = [words(f"{record['text']}</s>", return_tensors="pt").input_ids for record in texts]
    for rate in rates:
        for group in optimizer.param_groups:
            group["lr"] = rate
        loss = sum(plain(ids, labels=ids).loss * (ids.numel() - 1) for ids in rows) / sum(r.numel() - 1 for r in rows)
        loss.backward()
        torch.nn.utils.clip_grad_norm_(plain.parameters(), clip)
        optimizer.step()
        optimizer.zero_grad()
        found.append(loss.item())
    return found, plain


@pytest.fixture
def texts(tmp_path):
    (tmp_path / "texts.jsonl").write_text(lines_of(TEXTS))
    return "texts.jsonl"


@pytest.mark.parametrize("seed", range(20))
def test_dealing_keeps_each_row_and_evens_the_work_out(seed):
    rng = random.Random(seed)
    lengths, count, replicas = (
        [rng.randint(2, 60) for _ in range(rng.randint(1, 9))],
        rng.randint(1, 6),
        rng.randint(1, 2),
    )
    mask = (torch.arange(max(lengths)) < torch.tensor(lengths)[:, None]).long()
    batch = {"input_ids": mask * torch.arange(1, len(lengths) + 1)[:, None], "attention_mask": mask, "use_cache": False}
    parts = packing.dealt(batch, count, replicas)["input_ids"].parts
    assert len(parts) <= count * replicas and all(part[:, -1].any() for part in parts)
    assert len(parts) == len(lengths) or (len(parts) % replicas == 0 and len(parts) >= count // 2 * replicas)
    assert sorted((int(row[0]), int(row.count_nonzero())) for part in parts for row in part) == list(
        enumerate(lengths, 1)
    )
    lengths.sort(reverse=True)
    cuts = itertools.combinations(range(1, len(lengths)), min(count * replicas, len(lengths)) - 1)
    best = min(max((b - a) * lengths[a] for a, b in itertools.pairwise((0, *cut, len(lengths)))) for cut in cuts)
    assert max(part.numel() for part in parts) == best


def test_packed_rows_are_nearly_full():
    rng = random.Random(0)
    sizes = [rng.randint(2, 70) for _ in range(3000)]
    rows = list(packing.packed(enumerate(sizes), 128))
    assert sorted(itertools.chain(*rows)) == list(range(3000))
    assert max(sum(sizes[item] for item in row) for row in rows) <= 128 and sum(sizes) > 0.95 * 128 * len(rows)


@pytest.mark.parametrize("flags", ["", "--pack", "--pack --replicas 2 --ranks 1", "--replicas 2 --ranks 1"])
def test_dealt_and_packed_rows_give_the_gradients_of_each_text_alone(train, model, tmp_path, texts, monkeypatch, flags):
    def recording(pipe, **batch):
        shapes.append([part.shape for part in batch["input_ids"].parts])
        pipe.forward_backward(**batch)
        gradients.append(pipe.gradients())
        return pipe.optimizer_step()

    shapes, gradients = [], []
    monkeypatch.setattr(DealingPipeline.__base__, "train_step", recording)
    train(model, "--steps", 2, "--lr", 0.01, "--batch-size", 9, "--max-length", 40, *flags.split(), data=texts)
    assert losses(tmp_path / "out") == pytest.approx(plain_losses(model, TEXTS, [0.01] * 2)[0], rel=1e-5)
    plain, rows = loaded(model), [tokenizer()(f"{one['text']}</s>", return_tensors="pt").input_ids for one in TEXTS]
    sum(plain(ids, labels=ids).loss * (ids.numel() - 1) for ids in rows).div(
        sum(r.numel() - 1 for r in rows)
    ).backward()
    torch.testing.assert_close(
        gradients[0], {name: p.grad for name, p in plain.named_parameters()}, atol=1e-6, rtol=1e-4
    )
    assert sum(shape.numel() for shape in shapes[0]) < 0.75 * 9 * 26
    assert (sum(shape[0] for shape in shapes[0]) < 9) == ("--pack" in flags)


@pytest.mark.parametrize(("family", "works"), [("gpt2", True), ("mamba", False), ("bloom", False), ("lfm2", False)])
def test_packing_is_refused_where_documents_would_affect_each_other(train, tmp_path, texts, family, works):
    sizes = {"vocab_size": 258, "hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
    sizes |= (
        {"num_key_value_heads": 2, "layer_types": ["conv", "full_attention"], "initializer_range": 0.2}
        if family == "lfm2"
        else {}
    )
    config = hf.AutoConfig.for_model(family, **sizes, bos_token_id=0, eos_token_id=0)
    hf.AutoModelForCausalLM.from_config(config).save_pretrained("other")
    tokenizer().save_pretrained("other")
    outcome = train(
        "other", "--pack", "--steps", 1, "--max-length", 32, "--ranks", 1, data=texts, status=int(not works)
    )
    assert ("--pack does not work" in outcome.err) != works and (tmp_path / "out").exists() == works


@pytest.mark.parametrize(
    ("flags", "factors"),
    [
        ("--steps 4 --decay linear", [1, 0.75, 0.5, 0.25]),
        ("--epochs 5 --decay cosine --warmup 0.4", [0.5, 1, 1, 0.75, 0.25]),
        ("--epochs 9 --steps 4 --warmup 75%", [1 / 3, 2 / 3, 1, 1]),
    ],
)
def test_decay_warm_up_weight_decay_and_clipping(train, model, tmp_path, texts, flags, factors):
    recipe = ["--lr", 0.01, "--batch-size", 9, "--weight-decay", 0.5, "--clip-norm", 0.1, "--ranks", 1]
    train(model, *recipe, *flags.split(), data=texts)
    rates = [0.01 * factor for factor in factors]
    expected, plain = plain_losses(model, TEXTS, rates, clip=0.1, weight_decay=0.5)
    assert losses(tmp_path / "out", "lr") == pytest.approx(rates)
    assert losses(tmp_path / "out") == pytest.approx(expected, rel=1e-5)
    torch.testing.assert_close(loaded("out").state_dict(), plain.state_dict(), atol=1e-4, rtol=1e-4)
    assert "must stay" in train(model, "--resume", "--steps", 20, data=texts, status=1).err


def test_a_share_for_evaluation_and_the_progress_line(train, model, tmp_path, texts):
    outcome = train(model, "--eval", "34%", "--batch-size", 2, "--lr", 0, "--ranks", 1, data=texts)
    assert re.search(r"step 3 .* peak \d+\.\d GiB  0:00:00 left", outcome.out) and "6 records" in outcome.out
    train(model, "--resume", "--epochs", 2, "--eval-every", 3, "--ranks", 1, data=texts)
    first, second = losses(tmp_path / "out", "eval_loss")
    held_out = [TEXTS[index] for index in random.Random(0).sample(range(9), 3)]
    assert first == second == pytest.approx(plain_losses(model, held_out, [0])[0][0], rel=1e-5)
    assert min(losses(tmp_path / "out", "peak_memory")) > 2**20


def test_the_adapters_settings(train, model, tmp_path):
    flags = "--lora-alpha", 3, "--lora-dropout", 0.1, "--lora-targets", "v_proj,q_proj", "--steps", 1, "--ranks", 1
    train(model, *flags)
    saved = json.loads((tmp_path / "out" / "adapter_config.json").read_text())
    assert (saved["lora_alpha"], saved["lora_dropout"], sorted(saved["target_modules"])) == (
        3,
        0.1,
        ["q_proj", "v_proj"],
    )
    assert "Did you mean 'k_proj'" in train(model, "--lora-targets", "q_proj,k_prj", output="b", status=1).err


def test_a_mixture_trains_and_is_planned_with_its_experts_divided(stagewise, train, tmp_path, texts):
    language_model("mixtral", vocab_size=258, output_router_logits=False).save_pretrained("mixture")
    tokenizer().save_pretrained("mixture")
    flags = "--ranks", 1, "--replicas", 2, "--expert-parallel", 2
    outcome = train("mixture", "--steps", 2, "--lr", 0.01, "--batch-size", 9, *flags, data=texts)
    expected, _ = plain_losses(tmp_path / "mixture", TEXTS, [0.01] * 2)
    assert losses(tmp_path / "out") == pytest.approx(expected, rel=1e-4)
    for output in (outcome.out, stagewise("plan", "mixture", "--max-length", 32, *flags).out):
        assert "experts are divided among 2 replicas" in output


def test_a_preview_reads_no_weights_and_writes_nothing(stagewise, model, tmp_path):
    shutil.copytree(model, "light", ignore=shutil.ignore_patterns("*.safetensors"))
    (tmp_path / "a.jsonl").write_text(lines_of([chat("\x1b[2J?", "Yes") | {"id": 1}]))
    outcome = stagewise("train", "light", "a.jsonl", "--preview", "--output", "out")
    assert "[user]\\x1b[2J?</s>[assistant][[Yes</s>]]" in outcome.out and "not used: id" in outcome.out
    assert outcome.status == 0 and not (tmp_path / "out").exists()


CONFIGS = {
    "a.yaml": "\ufeffmodel: '{model}'\r\ndata: [my pairs.jsonl]\nlr: 1e-3\nbatch_size: 2\nsteps: 9\n"
    "lora-targets:\n - q_proj\nwarmup:\npack: yes\n",
    "a.TOML": "model = '{model}'\ndata = 'my pairs.jsonl'\nlr = 1e-3\nbatch-size = 2\nsteps = 9\n"
    "lora_targets = 'q_proj'\npack = true",
}


@pytest.mark.parametrize("name", CONFIGS)
def test_a_file_gives_the_options_and_flags_win(stagewise, model, tmp_path, name):
    (tmp_path / name).write_text(CONFIGS[name].format(model=model))
    outcome = stagewise("train", "--steps", 1, "--config", name, "-o", "out", "--no-pack", "--ranks", 1, *FIXED)
    assert outcome.status == 0, outcome.err
    recipe = json.loads((tmp_path / "out" / "stagewise-run.json").read_text())["recipe"]
    assert [recipe[key] for key in ("lr", "batch_size", "steps", "lora_targets", "pack")] == [
        1e-3,
        2,
        1,
        "q_proj",
        False,
    ]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.yaml", "weight_dekay: 1", "Unknown option 'weight_dekay'. Did you mean 'weight-decay'?"),
        ("a.yaml", "lr: 1\nlr: 2", "gives lr twice"),
        ("a.yaml", "steps: 2.5", "Invalid value for '--steps'"),
        ("a.yaml", "lora: {rank: 2}", "lora takes one plain value"),
        ("a.yaml", "lr: [", "not valid YAML"),
        ("a.yaml", "- lr", "has no options"),
        ("a.toml", "lr: 1", "not valid TOML"),
        ("a.toml", "decay = 'cos'", "cosine"),
        ("a.ini", "", ".yaml or .toml"),
        ("a.yaml", "warmup: 1.5", "neither steps nor a share"),
        ("a.yaml", "eval: 1.5", "no share of the data"),
        ("a.yaml", "report_to: [tensorbord]", "Did you mean 'tensorboard'"),
    ],
)
def test_a_wrong_option_in_a_file_is_named(stagewise, model, tmp_path, name, content, message):
    (tmp_path / name).write_text(content)
    status, _, err = stagewise("train", model, "my pairs.jsonl", "-o", "out", "--config", name)
    assert status and message in " ".join(err.replace("│", "").split()) and not (tmp_path / "out").exists()


def test_tensorboard_gets_the_metrics_of_a_job(model, tmp_path, monkeypatch, texts):
    monkeypatch.chdir(tmp_path)
    flags = "--output", "out", "--steps", 2, "--eval", 0.2, "--report-to", "tensorboard", "--pack", *FIXED
    job("-m", 2, "stagewise", "train", model, texts, *flags)
    events = EventAccumulator("out/logs/stagewise").Reload()
    for key in ("loss", "eval_loss"):
        assert [event.value for event in events.Scalars(key)] == pytest.approx(losses(tmp_path / "out", key))


@pytest.mark.parametrize("name", ["notes.txt", "pairs.jsonl"])
def test_a_folder_of_format_1_resumes(train, tmp_path, name):
    """The release that had format 1 wrote these folders, and `whole.json` has the losses of its unbroken runs."""
    zipfile.ZipFile(TESTS / "data" / "run-1.zip").extractall(tmp_path)
    folder, whole = tmp_path / name.partition(".")[0], json.loads((tmp_path / "whole.json").read_text())[name]
    record = json.loads((folder / "stagewise-run.json").read_text())
    record["recipe"]["model"] = str((tmp_path / "model").resolve())
    (folder / "stagewise-run.json").write_text(json.dumps(record))
    train("model", "--resume", "--steps", 4, data=name, output=folder)
    # The blank lines of plain text are learnt from now on, so only the steps before are the same.
    same = 2 if name == "notes.txt" else 4
    assert len(losses(folder)) == 4 and losses(folder)[:same] == pytest.approx(whole[:same], rel=1e-5)
    assert json.loads((folder / "stagewise-run.json").read_text())["recipe"].keys() == record["recipe"].keys()
    (tmp_path / name).write_text((tmp_path / name).read_text().replace("1", "2"))
    assert "the data was" in train("model", "--resume", data=name, output=folder, status=1).err


ADAPTERS = {
    "llama": {"target_modules": "all-linear"},
    "llama, DoRA": {"target_modules": ["q_proj"], "use_dora": True, "use_rslora": True},
    "llama, tied head": {"target_modules": ["q_proj", "lm_head"]},
    "llama, tied embedding": {"target_modules": ["embed_tokens"]},
    "llama, whole modules": {"target_modules": ["q_proj"], "modules_to_save": ["lm_head", "norm"]},
    "llama, biases": {"target_modules": ["q_proj"], "bias": "all"},
    "llama, single tokens": {"target_modules": ["q_proj"], "trainable_token_indices": list(range(0, 258, 2))},
    "gpt2": {"target_modules": ["c_attn"], "fan_in_fan_out": True},
    "mixtral": {"target_modules": ["q_proj"], "target_parameters": ["experts.gate_up_proj", "experts.down_proj"]},
}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("kind", ADAPTERS)
def test_a_merged_model_gives_the_adapters_logits(stagewise, tmp_path, kind):
    sizes = {
        "vocab_size": 258,
        "hidden_size": 16,
        "intermediate_size": 24,
        "num_hidden_layers": 4,
        "attention_bias": True,
    }
    heads = {"num_attention_heads": 2, "num_key_value_heads": 2, "tie_word_embeddings": True}
    hf.AutoModelForCausalLM.from_config(
        hf.AutoConfig.for_model(kind.partition(",")[0], **sizes | heads)
    ).save_pretrained("base")
    tokenizer(TEMPLATE).save_pretrained("base")
    adapted = peft.get_peft_model(
        loaded(tmp_path / "base"), peft.LoraConfig(r=2, task_type="CAUSAL_LM", **ADAPTERS[kind])
    ).eval()
    for parameter in adapted.parameters():
        if parameter.requires_grad:
            parameter.data += 0.1 * torch.randn_like(parameter)
    adapted.save_pretrained("adapter", save_embedding_layers=False)
    outcome = stagewise("merge", "adapter", "--output", "merged")
    assert outcome.status == 0, outcome.err
    ids = torch.randint(258, (2, 7))
    torch.testing.assert_close(loaded("merged")(ids).logits, adapted(ids).logits, atol=1e-5, rtol=1e-4)
    assert hf.AutoTokenizer.from_pretrained("merged").chat_template == TEMPLATE
    assert len(list((tmp_path / "merged").glob("*.safetensors"))) >= 3
    assert "exists already" in stagewise("merge", "adapter", "-o", "merged").err
    assert "no adapter" in stagewise("merge", "base", "-o", "other").err


def test_merging_leaves_the_model_alone_and_needs_the_adapters_values(model, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    torch.set_default_dtype(torch.float32)
    adapted = peft.get_peft_model(loaded(model), peft.LoraConfig(target_modules=["q_proj"], init_lora_weights=False))
    before = copy.deepcopy(adapted.state_dict())
    sw.merge_adapter(adapted, model, "~/merged")
    assert_same(adapted.state_dict(), before, exact=True)
    assert_same(
        loaded(tmp_path / "merged").state_dict(), copy.deepcopy(adapted).merge_and_unload().state_dict(), exact=True
    )
    with pytest.raises(sw.ConfigError, match="adapter is on the meta device"):
        sw.merge_adapter(adapted.to("meta"), model, tmp_path / "other")


def test_a_file_of_prompts_gives_what_each_gives_alone(stagewise, model, tmp_path):
    prompts = ["a", "é, and much more", "xy\x1b", "b" * 61, "cd"]
    (tmp_path / "a.txt").write_text("\r\n".join(prompts) + "\r\n\r\n")
    printed = stagewise("generate", model, "--prompts", "a.txt", "--max-new-tokens", 5, "--batch-size", 2).out
    results = [json.loads(line) for line in printed.splitlines()]
    expected = [continued(model, prompt, min(5, 64 - len(prompt.encode()))) for prompt in prompts]
    assert [result["prompt"] + result["completion"] for result in results] == expected

    records = [{"id": 7, "prompt": "a", "completion": "known"}, chat("a", "known")]
    (tmp_path / "b.jsonl").write_text(lines_of(records))
    arguments = "generate", model, "--prompts", "b.jsonl", "--max-new-tokens", 5, "-o", "new/out.jsonl"
    assert stagewise(*arguments)[:2] == (0, "")
    first, second = map(json.loads, (tmp_path / "new" / "out.jsonl").read_bytes().splitlines())
    assert first == records[0] | {"reference": "known", "completion": results[0]["completion"]}
    assert continued(model, "[user]a</s>[assistant]", 5) == f"[user]a[assistant]{second['completion']}"
    assert "exists already" in stagewise(*arguments).err
    (tmp_path / "b.jsonl").write_text(lines_of([*records, {"question": "a"}]))
    assert "b.jsonl, line 3" in stagewise(*arguments[:-2]).err
    assert stagewise("generate", model).status == 2


@pytest.mark.download
@pytest.mark.timeout(600)
def test_from_a_sharegpt_folder_and_a_config_file_to_a_merged_model(stagewise, tmp_path):
    name, question, answer = "HuggingFaceTB/SmolLM2-135M-Instruct", "Who sings at dawn?", "Every zorp."
    record = {"conversations": [{"from": "human", "value": question}, {"from": "gpt", "value": answer}]}
    (tmp_path / "chats").mkdir()
    for shard in "ab":
        (tmp_path / "chats" / f"{shard}.jsonl").write_text(lines_of([record]))
    options = f"model: {name}\ndata: [chats]\nlora_rank: 8\nlr: 2e-3\nsteps: 10\ndecay: cosine\nwarmup: 10%\n"
    (tmp_path / "recipe.yaml").write_text(options)
    for arguments in ("train --config recipe.yaml --output adapter", "merge adapter --output merged"):
        outcome = stagewise(*arguments.split())
        assert outcome.status == 0, outcome.err
    merged, words = hf.AutoModelForCausalLM.from_pretrained("merged"), hf.AutoTokenizer.from_pretrained("merged")
    messages = [{"role": "user", "content": question}]
    prompt = words.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt", return_dict=True)
    tokens = merged.generate(**prompt, max_new_tokens=12, do_sample=False)[0, prompt["input_ids"].shape[1] :]
    assert words.decode(tokens) == f"{answer}{words.eos_token}"

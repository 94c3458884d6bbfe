"""The `stagewise` command. Ranks take turns in this process, except where processes are the point."""

import functools
import importlib.metadata
import json
import os
import shutil
import signal
import sys

import peft
import pytest
import torch
import transformers as hf
from commands import chat, continued, lines_of, loaded, loss_on, metrics, run_here, save_model, tokenizer
from oracle import assert_same
from processes import job, python

import stagewise as sw
from stagewise.cli import options, terminal
from stagewise.cli.generate import Printer
from stagewise.cli.tuning.monitor import Monitor
from stagewise.utils import locks

PAIRS = [{"prompt": f"{i} and {i}{'?' * i}", "completion": f" make {2 * i}{'!' * (5 - i)}"} for i in range(5)]
FIXED = ["--schedule", "1f1b", "--microbatches", 2]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("a [red]model"))


@pytest.fixture
def stagewise(capsys, monkeypatch, tmp_path):
    torch.set_default_dtype(torch.float32)
    monkeypatch.setattr(options, "launch_for", lambda layout: "inline")
    monkeypatch.chdir(tmp_path)
    (tmp_path / "my pairs.jsonl").write_text(lines_of(PAIRS))
    return functools.partial(run_here, capsys)


@pytest.fixture
def train(stagewise):
    def train(model, *arguments, output="out", data="my pairs.jsonl", status=0):
        outcome = stagewise("train", model, data, "--output", output, *FIXED, *arguments)
        assert outcome.status == status, outcome.err
        return outcome

    return train


def test_help_and_schedules_need_no_torch(tmp_path):
    script = """if True:
        import sys
        from stagewise.cli.app import app
        for words in ("--help", "--version", "train --help", "plan --help", "schedule 1F1B --ranks 4 --output a.svg"):
            app(words.split(), standalone_mode=False)
        assert not {"torch", "transformers"} & sys.modules.keys()
    """
    output = python("-c", script, cwd=tmp_path)
    assert all(word in output for word in ("generate", "demo", "--memory-limit", "1f1b on 4 ranks, 8 microbatches"))
    assert f"stagewise {importlib.metadata.version('stagewise')}" in output
    assert "27% idle" in output and "activations of 4 microbatches" in output  # (P - 1) / (M + P - 1), and P
    assert (tmp_path / "a.svg").read_text().startswith("<svg")


def test_it_trains_as_a_plain_loop_would(train, model, tmp_path):
    """The file is smaller than one batch, so every step has all of it."""
    outcome = train(model, "--steps", 3, "--lr", 0.01, "--warmup", 2, "--eval", "my pairs.jsonl", "--eval-every", 2)
    plain = loaded(model)
    byte_tokenizer = tokenizer()
    byte_tokenizer.pad_token = byte_tokenizer.eos_token
    batch = byte_tokenizer(
        [f"{pair['prompt']}{pair['completion']}</s>" for pair in PAIRS], padding=True, return_tensors="pt"
    )
    in_prompt = torch.arange(batch.input_ids.shape[1]) < torch.tensor([[len(pair["prompt"])] for pair in PAIRS])
    labels = batch.input_ids.masked_fill(in_prompt | (batch.attention_mask == 0), -100)
    losses, rates = [], [0.005, 0.01, 0.01]
    optimizer = torch.optim.AdamW(plain.parameters(), weight_decay=0)
    for rate in [*rates, 0]:
        optimizer.param_groups[0]["lr"] = rate
        (loss := plain(**batch, labels=labels).loss).backward()
        torch.nn.utils.clip_grad_norm_(plain.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    steps, evaluations = ([row for row in metrics(tmp_path / "out") if key in row] for key in ("loss", "eval_loss"))
    assert [row["loss"] for row in steps] == pytest.approx(losses[:3], rel=1e-5)
    assert {row["step"]: row["eval_loss"] for row in evaluations} == pytest.approx(
        {2: losses[2], 3: losses[3]}, rel=1e-5
    )
    assert [(row["lr"], row["tokens"]) for row in steps] == [(rate, batch.attention_mask.sum()) for rate in rates]
    assert loaded("out")(**batch, labels=labels).loss.item() == pytest.approx(losses[3], rel=1e-5)
    assert str(model) in outcome.out and "\x1b" not in outcome.out and not outcome.err
    assert outcome.out.index("1f1b on 2 ranks") < outcome.out.index(
        f"step 3/3  epoch 3.00  loss {steps[2]['loss']:.4f}"
    )


@pytest.mark.parametrize(
    ("flags", "title", "rounding"),
    [
        ("--ranks 1 --replicas 2 --shard parameters", "2 replicas", 1e-5),
        ("--ranks 1 --tensor-parallel 2 --lora", "2 tensor-parallel slices", 1e-5),
        ("--ranks 1 --precision FP16", "fp16", 2**-10),
    ],
)
def test_other_layouts_give_the_same_model(train, model, tmp_path, flags, title, rounding):
    """The second batch has one row, so fewer than there are replicas."""
    common = ["--batch-size", 4, "--steps", 3, "--lr", 0.01, *flags.partition("--lora")[1].split()]
    train(model, *common, "--ranks", 1, output="plain")
    assert title in train(model, *common, *flags.split()).out
    losses, expected = (
        [*(row["loss"] for row in metrics(tmp_path / n)), loss_on(n, "1 make")] for n in ("out", "plain")
    )
    assert losses == pytest.approx(expected, rel=rounding)


def test_only_what_is_trained_is_widened_to_float32(train, model, tmp_path):
    shutil.copytree(model, "narrow")
    loaded(model).bfloat16().save_pretrained("narrow")
    for output, extra in {"whole": [], "lora": ["--lora"]}.items():
        train("narrow", "--precision", "bf16", "--ranks", 1, "--steps", 2, "--lr", 0.01, *extra, output=output)
        first, second = metrics(tmp_path / output)
        assert second["loss"] < first["loss"]
        (manifest,) = (tmp_path / output / "checkpoints").glob("*/stagewise.json")
        for name, entry in json.loads(manifest.read_text())["state"]["outline"].items():
            if entry["kind"] == "parameter":
                assert entry["dtype"] == ("bfloat16" if extra and "lora_" not in name else "float32"), name


def test_an_asynchronous_schedule(train, model):
    assert "pipedream" in train(model, "--schedule", "pipedream", "--batch-size", 4, "--steps", 3, "--lr", 0.01).out
    assert loss_on("out", "1 and 1? make 2") < loss_on(model, "1 and 1? make 2")


@pytest.mark.parametrize("lora", [[], ["--lora"]], ids=["whole", "lora"])
def test_ctrl_c_saves_and_resuming_is_exact(train, tmp_path, monkeypatch, lora):
    model = save_model(tmp_path / "model", attention_dropout=0.2)
    arguments, stepped = ["--epochs", 2, "--batch-size", 2, "--lr", 0.01, "--warmup", 5, *lora], Monitor.stepped

    def interrupting(self, report):
        stepped(self, report)
        if report.step == 4:
            os.kill(os.getpid(), signal.SIGINT)

    train(model, *arguments, "--resume", output="whole")
    monkeypatch.setattr(Monitor, "stepped", interrupting)
    assert "--resume" in train(model, *arguments, status=130).out
    assert loss_on("out", "1 and 1? make 2") < loss_on(model, "1 and 1? make 2")
    with (tmp_path / "out" / "metrics.jsonl").open("a") as file:
        file.write('{"step": 5, "lo')  # as a kill would leave it
    assert "--lr was 0.01 and is 0.02" in train(model, "--resume", "--lr", 0.02, status=1).err
    (tmp_path / "other.jsonl").write_text(lines_of(PAIRS[1:]))
    assert "the data was" in train(model, "--resume", data="other.jsonl", status=1).err
    train(model, "--resume")
    assert_same(loaded("out").state_dict(), loaded("whole").state_dict(), exact=True)
    varying = {"tokens_per_second": 0, "peak_memory": 0, "grad_norm": 0}  # the norm's last bit depends on the split
    resumed, whole = ([row | varying for row in metrics(tmp_path / n)] for n in ("out", "whole"))
    assert resumed == whole and len(whole) == 6


def test_overwriting_leaves_one_model_which_generates(stagewise, train, model, tmp_path):
    (tmp_path / "out").mkdir()
    (tmp_path / "out" / "notes.txt").write_text("mine")
    (tmp_path / "a.txt").write_text("[b]one two[/b] \x1b[2J\n")
    assert "has notes.txt" in train(model, status=1).err
    assert "no run to resume" in train(model, "--resume", status=1).err
    assert [file.name for file in (tmp_path / "out").iterdir()] == ["notes.txt"]
    for extra, steps in ([], 25), (["--lora"], 3), ([], 2):
        train(model, "--overwrite", "--steps", steps, "--lr", 0.03, "--ranks", 1, *extra, data="a.txt")
        assert "--resume" in train(model, status=1).err
        assert len(metrics(tmp_path / "out")) == steps
        assert [(tmp_path / "out" / f"{kind}config.json").exists() for kind in ("adapter_", "")] == [
            bool(extra),
            not extra,
        ]
        printed = stagewise("generate", "out", "[b]one", "--max-new-tokens", 30).out
        assert steps < 25 or printed == "[b]one two[/b] \\x1b[2J\n\n"
        assert steps == 25 or printed == f"{terminal.plain(continued('out', '[b]one', 30), sys.stdout)}\n"
    assert (tmp_path / "out" / "notes.txt").read_text() == "mine"


def test_text_is_printed_as_it_comes(capsys):
    byte_tokenizer = tokenizer()
    printer, seen = Printer(byte_tokenizer, "a"), []
    printer.put(torch.tensor([byte_tokenizer("a").input_ids]))
    for token in byte_tokenizer("bé\r\n").input_ids:
        printer.put(torch.tensor([token]))
        seen.append(capsys.readouterr().out)
    assert seen == ["ab", "", "é", "", "\n"]


def test_an_adapter_is_trained_further(train, model, tmp_path):
    train(model, "--lora-rank", 2, "--steps", 2, "--lr", 0.03, output="first")
    train("first", "--steps", 1, "--lr", 0)
    assert_same(loaded("out").state_dict(), loaded("first").state_dict(), exact=True)
    assert metrics(tmp_path / "out")[0]["loss"] < metrics(tmp_path / "first")[1]["loss"]


def test_weights_reach_inside_a_peft_wrapper(stagewise, model):
    def wrapped(base):
        return peft.get_peft_model(base, peft.LoraConfig(target_modules="all-linear", modules_to_save=["norm"]))

    with torch.device("meta"):
        empty = hf.AutoModelForCausalLM.from_config(hf.AutoConfig.from_pretrained(model))
    with sw.Pipeline(wrapped(empty), weights=model, launch="inline") as pipe:
        state, expected = pipe.state_dict(), wrapped(loaded(model)).state_dict()
    drawn = [(state.pop(key), expected.pop(key)) for key in list(expected) if "lora_A" in key]
    assert_same(state, expected, exact=True)
    assert len(drawn) == 14 and all(0.8 < ours.std() / theirs.std() < 1.25 for ours, theirs in drawn)


@pytest.mark.download
def test_lora_on_chat_data(stagewise, train, tmp_path):
    name = "distilbert/distilgpt2"
    (tmp_path / "chat.jsonl").write_text(lines_of([chat("Who?", "Zorp")]))
    outcome = train(name, "--lora", "--steps", 4, "--lr", 0.003, "--batch-size", 1, data="chat.jsonl")
    assert "no chat template" in outcome.err
    assert json.loads((tmp_path / "out" / "adapter_config.json").read_text())["base_model_name_or_path"] == name
    assert metrics(tmp_path / "out")[-1]["loss"] < 0.5 * metrics(tmp_path / "out")[0]["loss"]
    answer = continued("out", "User: Who?\nAssistant:", 3).partition("Assistant:")[2]
    assert stagewise("generate", "out", "Who?", "--chat", "--max-new-tokens", 3).out == f"Who?\n{answer}\n"


def test_in_a_job_one_process_speaks(train, model, tmp_path):
    train(model, "--steps", 2, output="here")
    output = job("-m", 2, "stagewise", "train", model, "my pairs.jsonl", "--output", "out", "--steps", 2, *FIXED)
    assert [output.count(text) for text in ("1f1b on 2 ranks", "step 2/2", "Saved")] == [1, 1, 1]
    here, there = ([row["loss"] for row in metrics(tmp_path / name)] for name in ("here", "out"))
    assert there == pytest.approx(here, rel=1e-5) and loaded("out")


def test_a_plan_needs_only_the_configuration(stagewise, tmp_path):
    sizes = {"hidden_size": 2048, "intermediate_size": 4096, "num_hidden_layers": 4, "num_attention_heads": 16}
    hf.LlamaConfig(**sizes).save_pretrained("<b>large")
    arguments = ["plan", "<b>large", "--ranks", 2, "--hardware", "a100", *FIXED]
    outcome = stagewise(*arguments, "--memory-limit", "40GiB", "--output", "plan.html")
    page = (tmp_path / "plan.html").read_text()
    for text in (" ".join(outcome.out.split()), page):
        assert all(part in text for part in ("estimates for A100", "of 40.0 GiB", "It fits", "tokens a second"))
    assert (
        "<svg" in page
        and "&lt;b&gt;large" in page
        and not any(part in page for part in ("<script", "src=", 'href="http'))
    )
    grid = stagewise(*arguments, "--replicas", 2, "--shard", "optimizer", "--tensor-parallel", 2, "--lora")
    assert "It fits on 8 x A100" in " ".join(grid.out.split()) and "are trained" in " ".join(grid.out.split()), grid.err
    refusal = stagewise(*arguments, "--memory-limit", "1GiB")
    assert refusal.status == 1 and "1.0 GiB" in refusal.err


def test_mistakes_get_one_message_before_any_weight_is_read(stagewise, model, tmp_path, monkeypatch):
    def folder(name, *files, **settings):
        os.mkdir(name)
        for file in files:
            shutil.copy(model / file, name)
        (tmp_path / name / "config.json").write_text(
            json.dumps(json.loads((model / "config.json").read_text()) | settings)
        )
        return name

    def refused(message, *arguments):
        status, _, err = stagewise(*arguments)
        assert status == 1 and message in err and err.startswith("Error: ") and err.count("\n") == 1, err
        assert not os.path.exists("out")

    light = folder("light", "tokenizer.json", "tokenizer_config.json", "chat_template.jinja")
    custom = folder("custom", model_type="own", auto_map={"AutoConfig": "own.Config"})
    (tmp_path / custom / "own.py").write_text("import os; os.mkdir('out')")
    (tmp_path / "\x1b[2J[red].jsonl").write_text('{"text": "a"}\n{"text": }')
    (tmp_path / "chat.json").write_text(
        lines_of([chat("a", "b"), chat("a", "b", "c")]).replace('"user", "content": "c"', '"system", "content": "c"')
    )
    (tmp_path / "a.parquet").write_text("PAR1")
    (tmp_path / "bare").mkdir()
    good = ["my pairs.jsonl", "--output", "out"]
    for message, arguments in {
        "\\x1b[2J[red].jsonl, line 2: this is not valid JSON": [light, "\x1b[2J[red].jsonl", *good[1:]],
        "line 2: the tokenizer's chat template refuses these messages: No system": [
            light,
            *good,
            "--eval",
            "chat.json",
        ],
        "wanted is 'body', but the fields found are 'prompt', 'completion'": [light, *good, "--field", "body"],
        "Cannot find the file lost.txt": [light, "lost.txt", *good[1:]],
        "has no data files": [light, "bare", *good[1:]],
        "Unknown --encoding": [light, *good, "--encoding", "klingon"],
        "Cannot find the model './lost'": ["./lost", *good],
        "has no config.json": [".", *good],
        "is a file, not a model": [good[0], *good],
        "not a causal language model": [folder("t5", model_type="t5"), *good],
        "needs custom code": [custom, *good],
        "tokenizer": [folder("mute"), *good],
        "neither model.safetensors": [light, *good],
        "the model to start from": [light, good[0], "--output", light, "--overwrite"],
        "is not a folder": [light, good[0], "--output", "a.parquet/out"],
        "not a learning rate": [light, *good, "--lr", "nan"],
        "Did you mean 'zb_v'": [model, *good, "--schedule", "zbv"],
        "not an amount of memory": [model, *good, "--memory-limit", "lots"],
    }.items():
        refused(message, "train", *arguments)
    refused("the model takes 64", "generate", light, "a" * 64)
    refused("End its name with .html", "plan", light, "--output", "plan.pdf")
    refused("Unknown schedule", "schedule", "quick")
    for library, extra, arguments in [
        ("peft", "lora", [*good, "--lora"]),
        ("pyarrow", "parquet", ["a.parquet", *good[1:]]),
        ("transformers", "hf", good),
    ]:
        monkeypatch.setitem(sys.modules, library, None)
        refused(f'pip install "stagewise[{extra}]"', "train", light, *arguments)


def test_a_missing_argument_is_named(stagewise):
    status, _, err = stagewise("train", "model", "data")
    assert status == 2 and "Missing option" in err
    assert "Usage" in (outcome := stagewise()).out and "Error" not in outcome.err


def test_a_name_that_the_hub_does_not_have(stagewise, monkeypatch):
    def lost(name, **_):
        raise OSError("404 Client Error\nand much more")

    monkeypatch.setattr("huggingface_hub.snapshot_download", lost)
    status, _, err = stagewise("generate", "nobody/nothing", "a")
    assert status == 1 and "Cannot find the model 'nobody/nothing'" in err and "(404 Client Error)" in err


def test_a_run_that_diverges_saves_no_model(train, model, tmp_path):
    assert "diverged at step" in train(model, "--steps", 9, "--lr", 1e30, "--ranks", 1, status=1).err
    assert not (tmp_path / "out" / "config.json").exists() and None in metrics(tmp_path / "out")[-1].values()


def test_a_folder_that_is_in_use_or_damaged_is_left_alone(train, model, tmp_path):
    train(model, "--ranks", 1)
    before, record = metrics(tmp_path / "out"), tmp_path / "out" / "stagewise-run.json"
    with locks.for_run(tmp_path / "out"):
        assert "Another run is using" in train(model, "--ranks", 1, "--overwrite", "--lr", 1, status=1).err
    for content, message in {'{"format": 4}': "Upgrade Stagewise", "{": "is damaged"}.items():
        record.write_text(content)
        assert message in train(model, "--resume", status=1).err
    shutil.rmtree(tmp_path / "out" / "checkpoints")
    assert "no checkpoint to resume" in train(model, "--resume", status=1).err
    assert metrics(tmp_path / "out") == before


def test_a_full_disk_leaves_the_earlier_model_and_tokenizer(train, model, tmp_path, monkeypatch):
    def contents():
        return {file.name: file.is_file() and file.read_bytes() for file in (tmp_path / "out").iterdir()}

    def fail(*_, **__):
        raise Exception("No space left on device (os error 28)")  # as tokenizers does

    train(model, "--ranks", 1)
    before = contents()
    monkeypatch.setattr(type(hf.AutoTokenizer.from_pretrained(model)), "_save_pretrained", fail)
    assert "No space left" in train(model, "--ranks", 1, "--resume", status=1).err
    assert contents() == before


def test_a_run_is_saved_when_its_reader_has_gone(train, model, tmp_path, monkeypatch):
    reading, writing = os.pipe()
    os.close(reading)
    with open(writing, "w") as stream, monkeypatch.context() as patch:
        patch.setattr(sys, "stdout", stream)
        train(model, "--ranks", 1)
    assert loaded("out")


def test_resuming_keeps_an_asynchronous_schedule_and_the_users_card(stagewise, train, model, tmp_path):
    train(model, "--lora", "--schedule", "pipedream")
    (card := tmp_path / "out" / "README.md").write_text("mine")
    assert "--schedule was pipedream and is 1f1b" in train(model, "--resume", status=1).err
    assert "pipedream on" in stagewise("train", model, "my pairs.jsonl", "-o", "out", "--resume", "--steps", 2).out
    assert card.read_text() == "mine"
    assert "keeps its rank" in train("out", "--lora-rank", 4, output="other", status=1).err


def test_a_token_that_the_model_lacks_is_named(stagewise, train, model):
    grown = tokenizer()
    grown.add_tokens(["make"])
    grown.save_pretrained(shutil.copytree(model, "grown"))
    for outcome in train("grown", status=1), stagewise("generate", "grown", "make"):
        assert "the token 'make' has the number 258" in outcome.err and outcome.err.count("\n") == 1


def test_generate_ignores_settings_that_it_cannot_follow(stagewise, model):
    settings = hf.GenerationConfig(do_sample=True, num_return_sequences=2, stop_strings=["x"])
    settings.save_pretrained(shutil.copytree(model, "own"))
    assert stagewise("generate", "own", "a", "--max-new-tokens", 3)[::2] == (0, "")


def test_eight_billion_parameters_fit_four_consumer_cards_if_the_host_has_room(stagewise):
    sizes = {"vocab_size": 128256, "hidden_size": 4096, "intermediate_size": 14336, "num_key_value_heads": 8}
    hf.LlamaConfig(**sizes, num_hidden_layers=32, num_attention_heads=32).save_pretrained("8b")
    arguments = ["plan", "8b", "--ranks", 4, "--hardware", "rtx 4090", "--schedule", "1f1b", "--max-length", 512]
    answer = " ".join(stagewise(*arguments, "--host-memory", "192GiB").out.split())
    assert "It fits on 4 x RTX4090" in answer and "live and step in host memory" in answer
    refusal = stagewise(*arguments, "--host-memory", "64GiB")
    assert refusal.status == 1 and "of host memory for rank" in " ".join(refusal.err.split())


def test_planning_draws_no_adapter(stagewise, model, monkeypatch):
    drawn = []
    monkeypatch.setattr(torch.nn.init, "kaiming_uniform_", lambda tensor, **_: drawn.append(tensor.is_meta))
    assert stagewise("plan", model, "--lora", *FIXED).status == 0 and drawn and all(drawn)


def test_two_buffered_weights_update_with_each_batch(stagewise, model):
    flags = "--lora", "--schedule", "pipedream_2bw", "--batch-size", 2, "--steps", 1
    assert "an update for every 2 microbatches" in stagewise("train", model, "my pairs.jsonl", "-o", "out", *flags).out


def test_advice_is_in_the_command_s_own_words(train, model, tmp_path):
    assert "In this command: --memory-limit" in train(model, "--memory-limit", "1KiB", status=1).err
    assert "only a configuration" in train(f"{model}/config.json", status=1).err
    assert "--seed" in train(model, "--seed", 2**70, status=1).err
    (data := tmp_path / "metrics.jsonl").write_text(lines_of(PAIRS))
    assert "over the data" in train(model, "--overwrite", output=".", data=data, status=1).err

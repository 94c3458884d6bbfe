"""Records of the kinds that people have, from any source, and what is learnt of them under real chat templates."""

import json
import re
from pathlib import Path

import datasets
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import trl
from commands import TEMPLATE, lines_of, tokenizer

import stagewise as sw
from stagewise.cli.data import sources
from stagewise.cli.data.batches import Batches
from stagewise.cli.data.fields import Fields
from stagewise.cli.data.reading import Data
from stagewise.cli.data.rows import IGNORED

U, A = {"role": "user", "content": "Capital of Peru?"}, {"role": "assistant", "content": "Lima."}
ASKED, ANSWERED = "[user]Capital of Peru?</s>", "[assistant]<Lima.</s>>"
WITH_SYSTEM = TEMPLATE.replace("m.role == 'system'", "false")
REAL = {file.stem: file for file in sorted((Path(trl.__file__).parent / "chat_templates").glob("*.jinja"))}


def data_of(*names, split=None, **fields):
    return Data(sources.find(list(map(str, names)), split=split), Fields(**fields))


@pytest.fixture
def shown(tmp_path):
    """Return the rows of one record as text, with angle brackets round what is learnt."""

    def shown(record, template=WITH_SYSTEM, brackets="<>", **fields):
        (file := tmp_path / "a.jsonl").write_text(lines_of([record]))
        words = tokenizer(template) if isinstance(template, str) else template
        batch = next(iter(Batches(data_of(file, **fields), words, 8, 10_000, 0)))
        texts = []
        for ids, labels, mask in zip(
            *(batch[key].tolist() for key in ("input_ids", "labels", "attention_mask")), strict=True
        ):
            parts = [[], []]
            for token, label in zip(ids[: sum(mask)], labels, strict=False):
                if (label != IGNORED) != len(parts) % 2:
                    parts.append([])
                parts[-1].append(token)
            pieces = [words.decode(part) for part in parts[1:]]
            texts.append("".join(f"{brackets[0]}{p}{brackets[1]}" if i % 2 else p for i, p in enumerate(pieces)))
        return "\n".join(sorted(texts, key=len))

    return shown


def real(name):
    """Return a tokenizer with this template, for which whatever looks like a special token in it is one."""
    source = REAL[name].read_text()
    words = tokenizer(source)
    special = re.findall(r"<\|[\w:]+\|>|<｜[^｜]+｜>|<\w+\|>|<end_of_\w+>|<EOS_TOKEN>", source)  # noqa: RUF001
    words.add_special_tokens({"bos_token": "<s>", "additional_special_tokens": sorted(set(special))})
    words.name_or_path = name
    return words


def calling(arguments):
    call = {"id": "a1b2c3d4e", "type": "function", "function": {"name": "weather", "arguments": arguments}}
    answer = {"role": "tool", "name": "weather", "tool_call_id": call["id"], "content": "Sunny"}
    return {"messages": [U, {"role": "assistant", "tool_calls": [call]}, answer, A]}


@pytest.mark.parametrize(
    ("record", "expected"),
    [
        ({"system": "Be brief.", "messages": [U, A]}, f"[system]Be brief.</s>{ASKED}{ANSWERED}"),
        ({"system": "Be brief.", "prompt": "1+1=", "completion": "2"}, "Be brief.\n\n1+1=<2</s>>"),
        *(
            (
                {"messages": [U, A | {"content": "Cusco.", key: off}, U, A]},
                f"{ASKED}[assistant]Cusco.</s>{ASKED}{ANSWERED}",
            )
            for key, off in [("weight", 0), ("train", False)]
        ),
        (
            {"instruction": "Translate.", "input": "Katze", "output": "cat"},
            "[user]Translate.\nKatze</s>[assistant]<cat</s>>",
        ),
        ({"instruction": "Say.", "input": "", "output": "cat"}, "[user]Say.</s>[assistant]<cat</s>>"),
        ({"instruction": "a", "context": "b", "response": "c"}, "[user]a\nb</s>[assistant]<c</s>>"),
        (
            {"instruction": "c", "output": "d", "history": [["a", "b"]]},
            "[user]a</s>[assistant]<b</s>>[user]c</s>[assistant]<d</s>>",
        ),
        (
            {"conversations": [{"from": "human", "value": "Hi"}, {"from": "gpt", "value": "Hello."}]},
            "[user]Hi</s>[assistant]<Hello.</s>>",
        ),
        ({"prompt": [U], "completion": [A]}, ASKED + ANSWERED),
        ({"prompt": json.dumps([U]), "completion": "Lima."}, ASKED + ANSWERED),
        ({"prompt": [U, A, U], "completion": [A]}, f"{ASKED}[assistant]Lima.</s>{ASKED}{ANSWERED}"),
        ({"prompt": U["content"], "completion": [U, A]}, ASKED + ANSWERED),
        (
            {"messages": [U | {"content": [{"type": "text", "text": "a"}, "b"]}, A], "label": True},
            f"[user]ab</s>{ANSWERED}",
        ),
    ],
)
def test_what_is_learnt_of_a_record(shown, record, expected):
    assert shown(record) == expected


def test_naming_an_instructions_fields_keeps_its_input(shown):
    record = {"instruction": "Translate.", "input": "Katze", "output": " cat"}
    assert shown(record, prompt="instruction", completion="output") == "Translate.\nKatze< cat</s>>"


@pytest.mark.parametrize(
    ("record", "message"),
    [
        ({"prompt": "1+1=", "completion": "3", "label": False}, "preference data"),
        ({"prompt": "1+1=", "chosen": "2", "rejected": "3"}, "preference data"),
        (
            {"messages": [U | {"content": [{"type": "text", "text": "a"}, {"type": "image"}]}, A]},
            "part 2 of message 1.*'image'",
        ),
        ({"messages": [U, A], "images": ["a.png"]}, "has 'images'"),
        ({"messages": [U, A | {"weight": 0.5}]}, "message 2 has the weight 0.5"),
        ({"messages": [U, A | {"weight": 0}]}, "nothing is learnt"),
        ({"messages": [U, A], "weight": 2}, "a weight other than 1"),
        ({"system": "a", "messages": [{"role": "system", "content": "b"}, U, A]}, "two different system prompts"),
        ({"messages": [U, A | {"reasoning_content": "Hm."}]}, "would drop the reasoning_content of message 2"),
        ({"messages": [U, A], "tools": [{"name": "weather"}]}, "would drop the tools"),
        ({"messages": [U, A], "chat_template_kwargs": {"chat_template": "x"}}, "may not replace the template"),
        (calling("{city"), "'arguments' is text, and not valid JSON"),
        (
            {"text": "A title", "data": [{"text": "a"}, {"text": "b"}]},
            "one record with 'text', or the 2 records in 'data'",
        ),
    ],
)
def test_what_would_be_misread_is_refused_with_its_line(shown, record, message):
    with pytest.raises(sw.ConfigError, match=f"a.jsonl, line 1: .*{message}"):
        shown(record)


def test_the_fields_that_are_not_used_are_listed(tmp_path):
    records = [{"id": 1, "text": "a", "replies": [{"text": "b"}], "note": None}, {"text": "c", "system": "d"}]
    (tmp_path / "a.jsonl").write_text(lines_of(records))
    assert list(data_of(tmp_path / "a.jsonl").unused) == ["id", "replies", "system"]


@pytest.mark.parametrize("name", ["qwen2_5", "qwen3", "llama3_1", "glm4moe", "deepseekv3", "mistral_nemo"])
def test_arguments_as_text_are_learnt_as_the_object(shown, name):
    text = shown(calling('{"city": "Lima"}'), real(name), "«»")
    assert text == shown(calling({"city": "Lima"}), real(name), "«»") and '\\"' not in text
    assert any("weather" in part and "city" in part for part in re.findall("«(.*?)»", text, re.DOTALL))


@pytest.mark.parametrize("name", ["smollm2", "phi4"])
def test_a_template_that_ignores_tool_calls_is_named(shown, name):
    with pytest.raises(
        sw.ConfigError, match=f"line 1: the chat template of {name} would drop the tool_calls of message 2"
    ):
        shown(calling({"city": "Lima"}), real(name))


def test_a_template_gets_the_records_variables(shown):
    template = "{{ mood }}" + TEMPLATE
    assert shown({"messages": [U, A], "chat_template_kwargs": {"mood": "glad"}}, template) == f"glad{ASKED}{ANSWERED}"


@pytest.mark.parametrize("name", REAL)
def test_each_reply_and_an_end_are_learnt_under_a_real_template(shown, name):
    words, turns = real(name), [U, A, U | {"content": "And Chile?"}, A | {"content": "Santiago."}]
    learnt = re.findall("«(.*?)»", shown({"messages": turns}, words, "«»"), re.DOTALL)
    assert len(learnt) == 2 and not any("Peru" in part or "Chile" in part for part in learnt)
    for part, reply in zip(learnt, ("Lima.", "Santiago."), strict=True):
        assert any(token in part.partition(reply)[2] for token in words.all_special_tokens), part


@pytest.mark.parametrize("name", ["qwen2_5", "llama3", "gemma3", "smollm2", "phi4"])
def test_the_labels_are_those_that_a_template_marks_itself(shown, name):
    words = real(f"{name}_training")
    marked = words.apply_chat_template([U, A], return_assistant_tokens_mask=True, return_dict=True)
    expected = words.decode(
        [token for token, mask in zip(marked.input_ids, marked.assistant_masks, strict=True) if mask]
    )
    assert (
        re.findall("«(.*?)»", shown({"messages": [U, A]}, real(name), "«»"), re.DOTALL)[0].strip() == expected.strip()
    )


RECORDS = [{"id": index, "system": "Be brief.", **calling({"abcde"[index]: index})} for index in range(5)]


def contents(data):
    return [example.content() for example in data]


def test_files_folders_patterns_and_data_sets_give_the_same(tmp_path, capsys):
    (shards := tmp_path / "my [1] shards" / "inner").mkdir(parents=True)
    (tmp_path / "all.jsonl").write_text(lines_of(RECORDS))
    (shards / "0.jsonl").write_text(lines_of(RECORDS[:2]))
    (shards / "1.jsonl").write_text("")
    pq.write_table(pa.Table.from_pylist(RECORDS[2:]), shards / "2.parquet")
    for name in ("README.md", "cover.png", ".hidden.jsonl"):
        (shards / name).write_text("no data")
    expected, files = contents(data_of(tmp_path / "all.jsonl")), [shards / "0.jsonl", shards / "2.parquet"]
    for names in (files, [shards.parent], [tmp_path / "my*" / "**" / "?.*"], [shards, files[0]]):
        assert contents(data_of(*names)) == expected, names
    assert re.search("not read as data: .*README.md, .*cover.png", capsys.readouterr().err)

    table = datasets.Dataset.from_list(RECORDS)
    table.save_to_disk(tmp_path / "saved")
    datasets.DatasetDict(train=table, test=table.select([0])).save_to_disk(tmp_path / "splits")
    (tmp_path / "repository").mkdir()
    for split, part in {"train": [0], "validation": range(5)}.items():
        pq.write_table(pa.Table.from_pylist(RECORDS).take(list(part)), tmp_path / "repository" / f"{split}.parquet")
    for name, split in {"saved": None, "splits": None, "repository": "validation"}.items():
        assert contents(data := data_of(tmp_path / name, split=split)) == expected and list(data.unused) == ["id"], name
    assert contents(data_of(tmp_path / "splits", split="test")) == expected[:1]
    for name, message in {"splits": "Did you mean 'test'", "saved": "without splits", "all.jsonl": "is none"}.items():
        with pytest.raises(sw.ConfigError, match=message):
            data_of(tmp_path / name, split="tset")


def test_only_what_looks_like_a_name_is_asked_of_the_hub(tmp_path, monkeypatch):
    def load_dataset(name, subset, split):
        asked.append((name, subset, split))
        return datasets.Dataset.from_list(RECORDS)

    asked = []
    monkeypatch.setattr(datasets, "load_dataset", load_dataset)
    monkeypatch.chdir(tmp_path)
    (tmp_path / "data").mkdir()
    assert data_of("someone/chats", split="train[:5]").count == 5
    for name in ("lost", "data/lost", "elsewhere/lost.jsonl", "./elsewhere/lost"):
        with pytest.raises(sw.ConfigError, match="Cannot find the file"):
            data_of(name)
    assert asked == [("someone/chats", None, "train[:5]")]


@pytest.mark.parametrize("name", ["a.jsonl", "a.txt"])
def test_a_share_is_set_aside_and_nothing_is_lost(tmp_path, name):
    lines = [f"line {number} of {'many ' * 10}\n" for number in range(200)]
    (tmp_path / name).write_text(
        "".join(lines) if name == "a.txt" else lines_of(lines).replace('"line', '{"text": "line').replace('"\n', '"}\n')
    )
    parts = [
        ["".join(example.completion for example in part) for part in data_of(tmp_path / name).split(0.1)] for _ in "ab"
    ]
    training, held_out = (text.splitlines(keepends=True) for text in parts[0])
    assert parts[0] == parts[1] and sorted(training + held_out) == sorted(lines) and 15 <= len(held_out) <= 25

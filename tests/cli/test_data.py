"""Data files as people save them, and the rows and batches that they become."""

import csv
import gzip
import io
import json
import tracemalloc
from collections import Counter

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from commands import TEMPLATE, chat, lines_of, tokenizer

import stagewise as sw
from stagewise.cli.data import batches
from stagewise.cli.data.batches import Batches
from stagewise.cli.data.examples import Chat, Text
from stagewise.cli.data.fields import Fields
from stagewise.cli.data.file import LIMIT, File
from stagewise.cli.data.reading import Data
from stagewise.cli.data.rows import IGNORED, rows_of
from stagewise.cli.data.template import Template

TEXTS = ["Café, s'il vous plaît", ' She said "no"; he | left', "Two\n\nlines\tand \u2028 晨 🎨"]
RECORDS = {
    "text": ([{"id": i, "text": text} for i, text in enumerate(TEXTS)], [("", text, True) for text in TEXTS]),
    "one column": ([{"text": text} for text in TEXTS], [("", text, True) for text in TEXTS]),
    "pairs": ([{"prompt": text, "completion": " yes"} for text in TEXTS], [(text, " yes", True) for text in TEXTS]),
    "chat": ([chat(text, "Yes") for text in TEXTS], [(chat(text, "Yes")["messages"], None, None) for text in TEXTS]),
}
SAVED = {
    "clean": str.encode,
    "mark": lambda text: text.encode("utf-8-sig"),
    "UTF-16": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "UTF-16 big-endian": lambda text: f"\ufeff{text}".encode("utf-16-be"),
    "UTF-16 without a mark": lambda text: text.encode("utf-16-le"),
    "CRLF": lambda text: text.replace("\n", "\r\n").encode(),
    "CR": lambda text: text.replace("\n", "\r").encode(),
    "no last line break": lambda text: text.rstrip("\n").encode(),
    "blank lines": lambda text: f"\n \n{text}\n\n  \n".encode(),
}


def table(records, separator=",", **dialect):
    writer = csv.writer(out := io.StringIO(), delimiter=separator, **{"lineterminator": "\n"} | dialect)
    writer.writerow(records[0])
    writer.writerows([json.dumps(v) if isinstance(v, list) else v for v in record.values()] for record in records)
    return out.getvalue()


FORMS = {
    "lines.jsonl": lines_of,
    "lines.json": lines_of,
    "lines.jsonl.txt": lines_of,
    "spaced.ndjson": lambda records: lines_of(records).replace("\n", "\n\n"),
    "array.json": json.dumps,
    "indented.jsonl": lambda records: json.dumps(records, indent=2),
    "wrapped.json": lambda records: json.dumps({"version": 1, "data": records}),
    "commas.csv": table,
    "semicolons.csv": lambda records: table(records, ";"),
    "bars.csv": lambda records: table(records, "|", quoting=csv.QUOTE_ALL),
    "tabs.tsv": lambda records: table(records, "\t"),
    "spaced.csv": lambda records: table(records, lineterminator="\n\n"),
    "titled.csv": lambda records: "sep=;\nMy export\n" + table(records, ";"),
}


def data(folder, name, content, encoding=None, **fields):
    (path := folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return Data([File(path, encoding)], Fields(**fields))


def read(*args, **kwargs):
    return [example[1:] for example in data(*args, **kwargs)]


def parquet(records):
    pq.write_table(pa.Table.from_pylist(records), out := io.BytesIO(), row_group_size=2)
    return out.getvalue()


def shouted(value):
    if isinstance(value, list):
        return list(map(shouted, value))
    return {key.upper(): shouted(item) for key, item in value.items()} if isinstance(value, dict) else value


@pytest.mark.parametrize("kind", RECORDS)
def test_every_form_gives_the_same(tmp_path, kind):
    records, expected = RECORDS[kind]
    for name, form in FORMS.items():
        for way, save in SAVED.items():
            assert read(tmp_path, name, save(form(records))) == expected, (name, way)
        assert read(tmp_path, f"My {name.upper()}", form(shouted(records))) == expected, name
        assert read(tmp_path, f"{name}.gz", gzip.compress(form(records).encode())) == expected, name
    assert read(tmp_path, "a.parquet", parquet(records)) == expected
    assert read(tmp_path, "My B.Parquet", parquet(shouted(records))) == expected


def test_plain_text_is_one_document(tmp_path):
    text = "Café  \n\n  indented, [and] {so}\n\t\n\n\nlast\n"
    written = {"no last line break": text[:-1], "blank lines": f"\n \n{text}\n\n  \n"}
    for way, save in SAVED.items():
        assert read(tmp_path, "My Notes.TXT", save(text)) == [("", written.get(way, text), True)], way
    *passages, last = read(tmp_path, "book", text * 9000)
    assert "".join(passage[1] for passage in [*passages, last]) == text * 9000
    assert {passage[2] for passage in passages} == {False} and last[2]


def test_fields_and_encodings_that_the_user_names(tmp_path):
    records = [{"Body": "é", "text": "no", "q": "a", "r": "b", "talk": chat("a", "b")["messages"]}]
    for name, content in {
        "a.csv": table(records),
        "a.txt": table(records, "\t"),
        "a.parquet": parquet(records),
    }.items():
        assert read(tmp_path, name, content, text="body") == [("", "é", True)]
        assert read(tmp_path, name, content, prompt="q", completion="r") == [("a", "b", True)]
    assert read(tmp_path, "a.json", json.dumps(records), text="talk") == [(records[0]["talk"], None, None)]
    assert read(tmp_path, "a.csv", "text\né, unquoted".encode("cp1252"), "cp1252") == [("", "é, unquoted", True)]
    assert read(tmp_path, "a.json", '["a", " ", {"text": ""}]') == [("", "a", True)]


GOOD = '{"text": "fine"}\n'
BROKEN = [
    ("a.jsonl", GOOD * 2 + '{"text": "cut\n' + GOOD, "line 3: this is not valid JSON .the line ends within a string"),
    ("a.jsonl", GOOD + '\n{"text": "open"\n' + GOOD, "line 3: this is not valid JSON.*goes on in line 4"),
    ("a.jsonl", GOOD + "{'text': 1}\n", "line 2: .*double quotes, at character 2"),
    ("a.jsonl", GOOD + '{"body": "x", "id": 1}', "line 2: the field wanted is .*'text', .* found are 'body', 'id'"),
    ("a.jsonl", GOOD + '{"prompt": "x"}', "line 2: .*'prompt' and 'completion'.* found are 'prompt'"),
    ("a.jsonl", GOOD + '{"text": null}', "line 2: the field 'text' is null"),
    ("a.jsonl", GOOD + '{"text": 4}', "line 2: the field 'text' is a number"),
    ("a.jsonl", GOOD + "4", "line 2: the record is a number"),
    ("a.jsonl", GOOD + '{"text": "\\ud83d"}', "line 2: the text has half of a character"),
    ("a.jsonl", GOOD + "[" * 100_000, "line 2: .*nested too deeply"),
    ("a.jsonl", (GOOD * 2000 + '{"text": "é"}').encode("cp1252"), "line 2001: this is not text in utf-8.*--encoding"),
    ("a.jsonl", lines_of([chat("a", "b"), chat("a")]), "line 2: no message has the role 'assistant'"),
    ("a.jsonl", '{"messages": [{"from": "gpt"}]}', "line 1: message 1 needs .*'role'.* found are 'from'"),
    ("a.jsonl", '{"messages": [{"role": "bot", "content": ""}]}', "line 1: message 1: Unknown role 'bot'"),
    ("a.jsonl", '{"messages": "hello"}', "line 1: the field 'messages' is text"),
    ("a.json", f"[\n{GOOD},{GOOD}", "line 4: .*ends before the closing"),
    ("a.json", f"[\n{GOOD}{GOOD}]", "line 3: .*Expecting ','"),
    ("a.csv", 'id,text\n1,"two\nlines"\n2,a,b\n', "line 4: the header has 2 columns, but this row 3"),
    ("a.csv", 'id,text\n1,a\n2,"open\n3,c\n', "line 3: .*a quote is left open"),
    ("a.csv", "id;kind\n1;text\n2;b\n", "line 1: the field wanted is .* found are 'id', 'kind'"),
    ("a.csv", "text,text\na,b\n", "line 1: two columns are named 'text'"),
    ("a.parquet", parquet([{"body": "x"}]), "row 1: the field wanted is .* found are 'body'"),
    ("a.parquet", parquet([{"text": "x"}] * 2 + [{"text": None}]), "row 3: the field 'text' is null"),
    ("a.parquet", parquet([{"text": "x"}])[:-9], "as Parquet"),
    ("a.jsonl.gz", gzip.compress(GOOD.encode())[:-9], "ended before"),
    ("a.txt", b"PK\x03\x04\x14\x00", "line 1: this is not text"),
    ("a.xlsx", "x", "Save it as one of these"),
    *((name, content, "is empty") for name in ("a.txt", "a.jsonl", "a.csv") for content in ("", "\ufeff \r\n\n")),
    ("a.json", "[]", "is empty"),
    ("a.csv", "id,text\n", "is empty"),
    ("a.parquet", "", "is empty"),
    ("a.parquet", parquet([]), "is empty"),
]


@pytest.mark.parametrize(("name", "content", "message"), BROKEN, ids=range(len(BROKEN)))
def test_a_broken_file_is_named_with_the_place_and_the_cause(tmp_path, name, content, message):
    with pytest.raises(sw.ConfigError, match=f"{name}.*{message}"):
        data(tmp_path, name, content)


@pytest.mark.parametrize(
    ("name", "form"), [("a.txt", "a\n%s\n"), ("a.jsonl", GOOD + '{"text": "%s"}\n'), ("a.csv", 'text\n"%s"\n')]
)
def test_the_limit_for_one_record(tmp_path, name, form):
    assert data(tmp_path, name, form % ("x" * (LIMIT - 20))).size > LIMIT - 20
    for length in (LIMIT + 1, 3 * LIMIT):
        with pytest.raises(sw.ConfigError, match="line 2: the record is longer than the limit of 5,000,000"):
            data(tmp_path, name, form % ("x" * length))


@pytest.mark.parametrize(
    ("name", "parts"), [("a.json", ("[", '{"text": "%s"},', '""]')), ("a.csv", ("text", "\n%s", ""))]
)
def test_a_large_file_is_not_held_whole(tmp_path, name, parts):
    with (tmp_path / name).open("w") as file:
        file.writelines([parts[0], *[parts[1] % ("x" * 50_000)] * 1600, parts[2]])
    tracemalloc.start()
    size = Data([File(tmp_path / name)], Fields()).size
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert size > 80_000_000 > 2 * peak


def learnt(example, length=1000, template=TEMPLATE):
    """Return each row's text, and the part of it that has labels."""
    byte_tokenizer = tokenizer(template)
    rows = list(rows_of(example, byte_tokenizer, Template(byte_tokenizer), length))
    assert all(len(row.ids) <= length and row.labels[0] == IGNORED for row in rows)
    assert all(label in (IGNORED, token) for row in rows for token, label in zip(*row, strict=True))
    return [
        (byte_tokenizer.decode(row.ids), byte_tokenizer.decode([label for label in row.labels if label != IGNORED]))
        for row in rows
    ]


def test_what_is_learnt():
    assert learnt(Text("", "", "abc")) == learnt(Text("", "", "abc</s>")) == [("abc</s>", "bc</s>")]
    assert learnt(Text("", "", "abc", ends=False)) == [("abc", "bc")]
    assert learnt(Text("", "Well? ", "yes")) == [("Well? yes</s>", " yes</s>")]  # " y" is one token
    talk = Chat("", chat("a", "b?c", "d", "e", "unanswered")["messages"])
    assert learnt(talk) == [("[user]a</s>[assistant]b?c</s>[user]d</s>[assistant]e</s>", "b?c</s>e</s>")]
    greeting = Chat("", [{"role": "assistant", "content": "Hi"}])
    assert learnt(greeting, template=f"Be kind.{TEMPLATE}") == [("Be kind.[assistant]Hi</s>", "Hi</s>")]
    forgetful = TEMPLATE.replace("m.content", "m.content if loop.last else m.content.split('?')[-1]")
    assert learnt(talk, template=forgetful) == [
        ("[user]a</s>[assistant]b?c</s>", "b?c</s>"),
        ("[user]a</s>[assistant]c</s>[user]d</s>[assistant]e</s>", "e</s>"),
    ]


@pytest.mark.parametrize("length", [2, 3, 8, 26, 27])
def test_nothing_of_a_long_text_is_lost_or_learnt_twice(length):
    letters = "abcdefghijklmnopqrstuvwxyz"
    for prompt in (0, 5, 20):
        rows = learnt(Text("", letters[:prompt], letters[prompt:]), length)
        assert "".join(labels for _, labels in rows) == f"{letters[max(prompt, 1) :]}</s>"
        assert all(text in f"{letters}</s>" and labels for text, labels in rows)


@pytest.mark.parametrize("room", [2**20, 2000], ids=["all at once", "through a pool"])
def test_each_epoch_has_every_row_in_an_order_that_can_be_repeated(tmp_path, monkeypatch, room):
    monkeypatch.setattr(batches, "_CHARACTERS", room)
    monkeypatch.setattr(batches, "_TOKENS", room // 10)
    texts = [f"row {i}" for i in range(50)]
    byte_tokenizer = tokenizer()
    source = data(tmp_path, "a.json", json.dumps(texts))

    def order(seed, epoch):
        (loader := Batches(source, byte_tokenizer, 8, 16, seed)).set_epoch(epoch)
        decoded = [byte_tokenizer.batch_decode(batch["input_ids"], skip_special_tokens=True) for batch in loader]
        assert list(map(len, decoded)) == [8] * 6 + [2] and loader.done == pytest.approx(1)
        return [text for batch in decoded for text in batch]

    assert Counter(order(0, 0)) == Counter(texts)
    assert texts != order(0, 0) == order(0, 0) != order(0, 1) != order(1, 1)

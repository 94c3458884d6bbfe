"""Plans, schedules and profiles as text, SVG, a page and a trace."""

import dataclasses
import io
import itertools
import json
import re
import runpy
import sys
from html.parser import HTMLParser
from pathlib import Path
from xml.etree import ElementTree

import pytest
from plans import MIB, fake_plan, slower, spread_plan

import stagewise as sw
from stagewise.plan.grid import Grid
from stagewise.plan.pictures.sheet import shares
from stagewise.plan.profile import Profile
from stagewise.plan.step import Memory, Span, Step

DOCS = Path(__file__).parents[2] / "docs"
SVG = "{http://www.w3.org/2000/svg}"


@pytest.fixture(autouse=True)
def _columns(monkeypatch):
    monkeypatch.setenv("COLUMNS", "100")


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.attributes, self.words = set(), set(), ""
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.attributes.update(attributes)

    def handle_data(self, data):
        self.words += data


def words_in_every_form(pictured):
    forms = [str(pictured), repr(pictured), " ".join(ElementTree.fromstring(pictured.to_svg()).itertext())]
    forms += [Page(html).words for html in (pictured.to_html(), pictured._repr_html_())]
    return [" ".join(form.split()) for form in forms]


def boxes(svg):
    """Return the tooltip, position and width of each box that has a tooltip."""
    rects = (box for box in ElementTree.fromstring(svg).iter(f"{SVG}rect") if len(box))
    return [(box[0].text, float(box.get("x")), float(box.get("width"))) for box in rects]


def profiled(plan):
    return Profile(plan, slower(plan.predicted))


def test_a_schedule_in_the_terminal():
    schedule = sw.make_schedule("1f1b", 2, 3)
    assert str(schedule).splitlines() == [
        "A schedule on 2 ranks, 3 microbatches",
        "With F = B = W = 1 on a rank, a step takes 12 and is 25% idle.",
        "At the peak, a rank holds the activations of 2 microbatches.",
        "",
        "                                                          idle",
        "rank 0  F0--F1--........BW0-----F2--BW1-----....BW2-----   25%",
        "rank 1  ....F0--BW0-----F1--BW1-----F2--BW2-----........   25%",
        "        |0                  |5                  |10",
        "F forward, BW backward, . idle, numbers: microbatches",
    ]
    assert repr(schedule) == "rank 0  0F0 0F1 0BW0 0F2 0BW1 0BW2\nrank 1  1F0 1BW0 1F1 1BW1 1F2 1BW2"


def test_with_less_room_the_timeline_has_letters_and_then_shades():
    letters, shades = str(sw.make_schedule("dualpipe_v", 4, 8)), str(sw.make_schedule("gpipe", 16, 64))
    assert "rank 3  ...FfFfFfFfFxxfXXF" in letters and "activations of 4.5 microbatches" in letters
    assert "X backward" in letters and "lower case: a rank's second stage" in letters
    assert re.search(r"rank 0   #{20,}[+:]?\.{10,}[+:]?#{40,} +19%", shades) and "# at least 90% busy" in shades


def test_a_plan_has_its_figures_in_every_form():
    plan = fake_plan()
    step = plan.predicted
    for words in words_in_every_form(plan):
        assert "1f1b on 2 ranks, 4 microbatches" in words and "embed .. layers.1" in words
        assert f"Predicted step: {1e3 * step.seconds:.1f} ms, {step.idle:.0%} idle" in words
        assert f"{step.memory[0].total / MIB:.1f} MiB of 128.0 MiB, on rank 0" in words
        assert "stimate" not in words
    row = ["1", "3,145,728", f"{1e3 * step.busy[1]:.1f}", f"{step.memory[1].total / MIB:.1f}", "MiB", "1"]
    assert [*row, f"{1e3 * sum(plan.forecast.cost(1, 1, 'never')[::3]):.2f}", "layers.2", "..", "head"] in [
        line.split() for line in str(plan).splitlines()
    ]
    assert str(plan).endswith("Because.\nMind.") and "<p>Because.</p>\n<p>Mind.</p>" in plan.to_html()


def test_recomputed_offloaded_and_spread_stages_are_marked():
    plan = dataclasses.replace(spread_plan(), recompute=("always", "offload", "never"))
    counts = [sum(action[:2] == ("F", 2) for action in order) for order in plan.tuned]
    for words in words_in_every_form(plan):
        assert "(recomputed)" in words and "(offloaded)" in words
        assert re.findall(r"head \(spread: (\d) of 4 microbatches\)", words) == list(map(str, counts))


def test_the_grid_is_stated_and_a_rank_shows_one_slice():
    plan = dataclasses.replace(fake_plan(), grid=Grid(4, "optimizer", 2, frozenset({"head.weight"}), "bf16"))
    for words in words_in_every_form(plan):
        assert "16 workers: 2 ranks x 4 replicas x 2 tensor-parallel slices." in words
        assert "The replicas shard the optimizer state. Mixed precision: bf16." in words
    assert "2,621,440" in str(plan) and "workers" not in str(fake_plan())
    assert json.loads(profiled(plan).to_json())["traceEvents"]


def test_before_the_first_batch_there_are_no_times():
    for words in words_in_every_form(dataclasses.replace(fake_plan(), machine=None)):
        assert "Nothing is measured yet" in words and "20% idle" in words and "layers.2 .. head" in words
        assert not re.search(r"\bms\b|MiB|Predicted", words)


def test_estimates_are_marked_in_every_form():
    plan = fake_plan(assumed="an H100")
    for words in (*words_in_every_form(plan), *words_in_every_form(profiled(plan))):
        assert "estimates for an H100" in words and "Estimated step" in words and "redicted" not in words
    assert {"name": "Estimated for an H100"} in [e["args"] for e in json.loads(profiled(plan).to_json())["traceEvents"]]


def test_names_stay_text():
    names = ["<script>alert(1)</script>", "\x1b[2J\r\n\x00", '"&amp;\u202e\ud800', "</style><img src=x>"]
    plan = fake_plan("zb_v", names=names, assumed="<b>\x07")
    plan = dataclasses.replace(plan, reason="<a href=x>\x1b]0;")
    for words in words_in_every_form(profiled(plan)):
        assert all(name in words for name in (names[0], r"\x1b[2J\r\n\x00", r'"&amp;\u202e\ud800', names[3]))
        assert words.isprintable() and r"<b>\x07" in words
    assert Page(plan.to_html()).tags == Page(fake_plan("zb_v").to_html()).tags


def test_an_ascii_terminal_can_print_any_name(monkeypatch):
    plan = fake_plan(names=["\u5c42", "b"])
    assert "\u5c42" in repr(plan)
    monkeypatch.setattr(sys, "stdout", stream := io.TextIOWrapper(io.BytesIO(), encoding="ascii"))
    print(plan, flush=True)
    assert rb"\u5c42" in stream.buffer.getvalue()


@pytest.mark.parametrize("columns", [72, 80, 132])
def test_the_text_fits_the_terminal(columns, monkeypatch):
    plan = fake_plan("zb_v", 4, 8, names=[f"model.language_model.decoder.layers.{i}" for i in range(16)])
    usual = repr(plan)
    monkeypatch.setenv("COLUMNS", str(columns))
    for pictured in (plan, profiled(plan), fake_plan(ranks=12, microbatches=64), sw.make_schedule("v_min", 4, 8)):
        assert max(map(len, str(pictured).splitlines())) <= columns
    assert repr(plan) == usual  # the processes of a job compare it


def test_a_page_needs_nothing_else():
    html = profiled(fake_plan()).to_html()
    page = Page(html)
    assert html.startswith("<!DOCTYPE html>") and "prefers-color-scheme: dark" in html
    assert {"svg", "table"} <= page.tags and not {"script", "img", "iframe"} & page.tags
    assert {value for name, value in page.attributes if name in ("href", "src")} == {"data:,"}
    assert "url(" not in html and "@import" not in html


def test_boxes_are_where_and_as_long_as_their_actions_and_memory():
    profile = profiled(fake_plan("zb_h1"))
    spans = [span for step in (profile.measured, profile.predicted) for rank_spans in step.spans for span in rank_spans]
    timed = sorted((x, width) for tip, x, width in boxes(profile.to_svg()) if tip.endswith("ms"))
    scale = (timed[-1][0] - timed[0][0]) / max(span.start for span in spans)
    assert [x - timed[0][0] for x, _ in timed] == pytest.approx(sorted(scale * s.start for s in spans), abs=0.2)
    lengths = sorted(scale * (span.end - span.start) for span in spans)
    assert sorted(width for _, width in timed) == pytest.approx(lengths, abs=1.1)  # less the gap between boxes
    bars = [width for tip, _, width in boxes(profile.to_svg()) if tip.startswith("activations")]
    sizes = [step.memory[rank].activations for rank in range(2) for step in (profile.measured, profile.predicted)]
    assert [bar / bars[0] for bar in bars] == pytest.approx([size / sizes[0] for size in sizes], rel=1e-2)


def test_shares_of_time_add_up_to_the_work():
    step = fake_plan("zb_v", 4, 16).predicted
    by_kind = shares(step.spans[1], step.seconds, 7)
    assert sum(map(sum, by_kind.values())) * step.seconds / 7 == pytest.approx(step.busy[1])
    assert all(sum(column) <= 1 + 1e-9 for column in zip(*by_kind.values(), strict=True))


def test_64_ranks_and_256_microbatches_stay_small():
    plan = fake_plan("1f1b", 64, 256)
    assert len(plan.to_html()) < 250_000 and "height: share of the time" in plan.to_svg()
    lines = str(plan).splitlines()
    assert len(lines) < 2 * 64 + 20 and max(map(len, lines)) <= 100


def test_a_profile_shows_both_steps_on_one_scale():
    profile = profiled(fake_plan())
    for words in words_in_every_form(profile):
        assert "Measured step: 57" in words and "Predicted step: 46.1 ms" in words and "124% of the time" in words
    measured, predicted = (line.rindex("U") - 8 for line in str(profile).splitlines() if line.startswith("rank 0 "))
    assert measured / predicted == pytest.approx(1.25, rel=0.03)


def test_a_profile_of_an_unmeasured_plan_or_of_fewer_microbatches():
    plan = spread_plan()
    first = [
        [span for span in rank_spans if span.action and not span.action.microbatch]
        for rank_spans in plan.predicted.spans
    ]
    assert "- / " in str(Profile(plan, Step(first, [Memory()] * 2)))
    alone = Profile(dataclasses.replace(plan, machine=None), plan.predicted)
    assert alone.predicted is None
    assert all("Measured step" in words and "redicted" not in words for words in words_in_every_form(alone))


def test_a_trace_has_a_track_for_each_rank_of_each_step(tmp_path):
    profile = profiled(fake_plan("zb_v"))
    profile.save(tmp_path / "trace.json")
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    names = {(event["pid"], event.get("tid")): event["args"]["name"] for event in events if event["ph"] == "M"}
    tracks = {}
    for event in (event for event in events if event["ph"] == "X"):
        track = tracks.setdefault((names[event["pid"], None], names[event["pid"], event["tid"]]), [])
        track.append(Span(event["name"], event["ts"], event["ts"] + event["dur"]))
    assert len(tracks) == 4
    for caption, step in {"Measured": profile.measured, "Predicted": profile.predicted}.items():
        for rank, spans in enumerate(step.spans):
            track = tracks[caption, f"rank {rank}"]
            assert track == [(str(s.action or "update"), round(1e6 * s.start), round(1e6 * s.end)) for s in spans]
            assert all(before.end <= after.start for before, after in itertools.pairwise(track))


@pytest.mark.parametrize(
    "pictured",
    [fake_plan(), sw.make_schedule("zb_v", 2, 2), profiled(fake_plan())],
    ids=["plan", "schedule", "profile"],
)
def test_the_suffix_chooses_the_form(pictured, tmp_path):
    for name, form in {"a.json": pictured.to_json, "a.SVG": pictured._repr_svg_, "a b.html": pictured.to_html}.items():
        pictured.save(tmp_path / name)
        assert (tmp_path / name).read_text(encoding="utf-8") == form()
    with pytest.raises(sw.ConfigError, match=r"End its name with .json, .svg or .html"):
        pictured.save(tmp_path / "a.png")


def test_the_pictures_in_the_docs_are_up_to_date():
    pictures = runpy.run_path(str(DOCS / "draw_schedules.py"))["pictures"]()
    page = (DOCS / "schedules.md").read_text(encoding="utf-8")
    for name, picture in pictures.items():
        assert (DOCS / "pictures" / name).read_text(encoding="utf-8") == picture, "Run python docs/draw_schedules.py"
        assert f"(pictures/{name})" in page

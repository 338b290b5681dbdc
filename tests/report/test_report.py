import base64
import itertools
import random
import re
import shlex
from html.parser import HTMLParser
from xml.etree import ElementTree

import pytest

import safetrain
from safetrain.errors import ConfigError
from safetrain.report import charts, sections, write_report
from safetrain.report.series import Marks, Series
from tests.report.runs import full_run, write_run

TIME_AXIS = "audits and events"


class Page(HTMLParser):
    """A run's report, as a browser reads it."""

    def __init__(self, folder):
        super().__init__()
        self.source = write_report(folder).read_text(encoding="utf-8")
        self.elements, self.texts = [], []
        self.feed(self.source)

    def handle_starttag(self, tag, attrs):
        self.elements.append((tag, dict(attrs)))

    def handle_data(self, data):
        if data.strip():
            self.texts.append(data)

    def all(self, tag, attribute):
        return [attrs[attribute] for name, attrs in self.elements if name == tag]

    def charts(self):
        return [attrs["aria-label"] for _, attrs in self.elements if attrs.get("role") == "img"]

    def points(self, group):
        """For each of matplotlib's groups of that name, its line's corners, or else its marks."""
        found = []
        for svg in re.findall(r"<svg.*?</svg>", self.source.replace("xlink:", "")):
            for each in ElementTree.fromstring(svg).iterfind(f".//g[@class='{group}']"):
                marks = [(use.get("x"), use.get("y")) for use in each.iter("use")]
                line = each.find("path")
                pairs = marks or re.findall(r"([-\d.]+) ([-\d.]+)", line.get("d"))
                found.append([(float(x), float(y)) for x, y in pairs])
        return found


def test_the_page_shows_every_part_of_a_run_and_needs_no_other_file(tmp_path):
    page = Page(full_run(tmp_path))
    assert page.charts() == ["loss", "psnr", TIME_AXIS, "loss scale", "largest activations"]
    assert {"36.445", "96.2%", "lr stayed at 0.001."} <= set(page.texts)
    assert any(text.startswith("body.7 (conv2d) reached 84,089") for text in page.texts)
    (source,) = page.all("img", "src")
    picture = (tmp_path / "pictures" / "comparison.png").read_bytes()
    assert base64.b64decode(source.removeprefix("data:image/png;base64,")) == picture
    assert not re.search(r"https?:|<script|<link|url\((?!#)|href=\"(?!#)", page.source)


def test_curves_are_drawn_to_scale(tmp_path):
    rows = [
        {"step": step, "kind": "train", "loss": loss} for step, loss in ((0, 4), (1, 2), (4, 1))
    ]
    (((x0, y0), (x1, y1), (x2, y2)),) = Page(write_run(tmp_path, rows)).points("curve")
    assert x0 < x1 and y0 < y1
    assert ((x1 - x0) / (x2 - x0), (y1 - y0) / (y2 - y0)) == pytest.approx((1 / 4, 2 / 3), abs=0.01)


def test_layers_are_listed_tightest_first_with_their_headroom(tmp_path):
    modules = {"calm": 6.5504, "tight": 32752.0, "gone": None, "dead": 0.0}
    page = Page(write_run(tmp_path, [{"step": 1, "kind": "headroom", "modules": modules}]))
    cells = page.texts[page.texts.index("headroom") + 1 :]
    assert [cell.rstrip("\N{MULTIPLICATION SIGN}") for cell in cells[:12]] == [
        *("gone", "not finite", "not finite", "none"),
        *("tight", "32,752", "32,752", "2.0"),
        *("calm", "6.5504", "6.5504", "10,000"),
    ]


def test_users_text_stays_text(tmp_path):
    text = '"><b id=mine>&amp; é'
    folder = full_run(tmp_path / text, name=text)
    with (folder / "metrics.jsonl").open("a") as file:
        file.write('{"step": 1, "kind": "<b id=mine>", "\\"><b id=mine>\\ud800": 1}\n')
    (folder / "pictures" / "comparison.png").rename(folder / "pictures" / f"{text}.png")
    page = Page(folder)
    assert not any(attributes.get("id") == "mine" for _, attributes in page.elements)
    assert text in page.texts and page.all("img", "alt") == [text]


def test_a_long_run_makes_a_small_page_that_keeps_its_spike(tmp_path):
    rows = [{"step": n, "kind": "train", "loss": 9 if n == 7777 else 1} for n in range(20_000)]
    page = Page(write_run(tmp_path, rows))
    (band,) = page.points("band")
    top, bottom = min(y for _, y in band), max(y for _, y in band)
    assert len(page.source) < 30_000
    assert bottom - top > 140 and sum(y == top for _, y in band) == 1


def test_thinning_keeps_the_mean_and_the_extremes():
    generator = random.Random(0)
    for length in (1, 8, 9, 1000):
        values, series = [generator.gauss(0, 1) for _ in range(length)], Series(8)
        for step, value in enumerate(values):
            series.add(step, value)
        assert len(series.buckets) <= 8
        assert sum(b.mean * b.count for b in series.buckets) == pytest.approx(sum(values))
        assert (min(b.low for b in series.buckets), series.peak) == (min(values), max(values))


def test_any_range_gets_a_few_distinct_short_labels():
    generator = random.Random(0)
    for growth, (sign, base) in itertools.product(
        [0, 1e-15, 1e-6, 1e-3, 1, 1e30], [(1, None), (-1, None), (1, 10), (1, 2)]
    ):
        low, series = sign * 10 ** generator.uniform(-320, 60), Series(8)
        series.add(0, low)
        series.add(1, low * (1 + growth))
        svg = charts.lines([charts.Curve(series, "c0")], 1, base=base)
        labels = re.findall(r'"ytick_\d+".*?<text[^>]*>(.*?)</text>', svg)
        assert 2 <= len(set(labels)) == len(labels) <= 7, labels
        assert max(map(len, labels)) <= 12, labels


def test_a_killed_runs_torn_and_odd_rows_are_counted_and_the_rest_is_shown(tmp_path):
    rows = [
        {"step": 1, "kind": "train", "loss": 2.5, "note": "text", "never": None, "huge": 10**400},
        {"step": 2, "kind": "train", "loss": None, "loss_scale": 0},
        {"step": 2, "kind": "episode", "return": -3},
        {"step": 2, "kind": "event", "event": None},
        {"step": 2, "kind": "headroom", "modules": [1]},
        [1, 2],
        {"kind": "train"},
    ]
    write_run(tmp_path, rows, summary=[])
    with (tmp_path / "metrics.jsonl").open("ab") as file:
        file.write(b'\n\xff\x00\n{"step": 3, "ki')
    page = Page(tmp_path)
    assert page.charts() == ["loss", "return", TIME_AXIS]
    assert any("unfinished" in text and "metrics.jsonl: 4" in text for text in page.texts)
    assert "1 not finite · last not finite" in page.texts


def test_a_run_that_did_not_finish_says_how_it_ended(tmp_path):
    write_run(tmp_path, [], {"status": "diverged", "steps": 3})
    assert "3 steps · diverged" in Page(tmp_path).texts


def test_an_empty_folder_gets_a_page_and_a_missing_one_an_error(tmp_path):
    assert tmp_path.name in Page(tmp_path).texts
    with pytest.raises(ConfigError, match="absent is not a folder"):
        write_report(tmp_path / "absent")


def test_only_the_runs_own_pictures_are_embedded_within_a_budget(tmp_path, monkeypatch):
    pictures = full_run(tmp_path) / "pictures"
    monkeypatch.setattr(sections, "_PICTURE_BYTES", 5000)
    (pictures / "big.png").write_bytes(bytes(6000))
    (pictures / "notes.txt").write_text("no picture")
    (pictures / "link.png").symlink_to(tmp_path / "config.yaml")
    page = Page(tmp_path)
    assert page.all("img", "alt") == ["comparison"]
    assert any("big.png" in text for text in page.texts)


def evaluations(metrics):
    return [{"step": step, "kind": "eval", **metrics(step)} for step in (1, 2, 3)]


@pytest.mark.parametrize("prefix", ["", "Set5/"])
def test_bicubic_is_a_baseline_and_the_best_checkpoint_is_marked(tmp_path, prefix):
    psnr, bicubic, scores = f"{prefix}psnr", f"{prefix}bicubic_psnr", {1: 30, 2: 36, 3: 35}
    rows = evaluations(lambda step: {psnr: scores[step], bicubic: 33, "bicubic_alone": 1})
    best = {"step": 2, "metric": psnr, "value": 36, "checkpoint": "checkpoints/step-00000002"}
    page = Page(write_run(tmp_path, rows, {"status": "finished", "best": best}))
    assert page.charts() == [psnr, "bicubic_alone"]
    (low, high, _), ((_, level), _) = page.points("curve")[0], page.points("baseline")[0]
    assert level == pytest.approx((low[1] + high[1]) / 2)
    assert page.points("best") == [[high]]
    assert {"bicubic 33", "best: 36 at step 2"} <= set(page.texts)


def test_a_loss_scale_that_never_moved_takes_a_line(tmp_path):
    rows = [{"step": step, "kind": "train", "loss": 1, "loss_scale": 65536.0} for step in (1, 2)]
    page = Page(write_run(tmp_path, rows))
    assert page.charts() == ["loss"]
    assert "The loss scale stayed at 65,536." in page.texts


def event(step, kind, magnitude=None):
    record = {"step": step, "kind": kind, "magnitude": magnitude, "message": kind}
    return {"step": step, "kind": "event", "event": record}


def test_events_stand_at_their_steps_and_a_flood_of_one_kind_hides_no_other(tmp_path):
    rows = [event(0, "audit"), event(100, "promoted"), event(400, "demoted")]
    page = Page(write_run(tmp_path, [*rows, *[event(400, "dropped")] * 300]))
    (start,), (promoted,), (end,) = (page.points(f"events-{row}")[0] for row in range(3))
    assert (promoted[0] - start[0]) / (end[0] - start[0]) == pytest.approx(1 / 4)
    assert start[1] < promoted[1] < end[1]


def test_routine_events_give_way_in_the_table_and_all_stand_on_the_time_axis(tmp_path):
    rows = [event(step, "dropped") for step in range(1, 301)]
    page = Page(write_run(tmp_path, [*rows, event(300, "demoted")]))
    assert "demoted" in page.source.partition("<details>")[0].partition("<table")[2]
    ((end, _),), dropped = page.points("events-0")[0], page.points("events-1")[0]
    assert dropped[-1][0] == end and end - dropped[0][0] > 195  # The axis is 204 long.


def test_thinned_marks_leave_every_step_near_one():
    generator = random.Random(0)
    for length in (1, 16, 17, 3000):
        steps, marks = sorted(generator.choices(range(10**5), k=length)), Marks(16)
        for step in steps:
            marks.add(step)
        assert len(marks.steps) <= 16 and set(marks.steps) <= set(steps)
        assert all(min(abs(step - mark) for mark in marks.steps) < 2e5 / 16 for step in steps)


def test_the_setting_that_the_page_offers_names_the_same_places(tmp_path):
    places = ["1.10", "body.3:self", "größe"]
    page = Page(write_run(tmp_path, [], {"precision": {"promoted": places}}))
    (setting,) = (text for text in page.texts if "fp32_modules" in text)
    assert safetrain.load_config(*shlex.split(setting)).precision.fp32_modules == places


@pytest.mark.parametrize(
    ("summary", "shown"),
    [
        ({"precision": {"uncured_error": 0.25}}, "25%"),
        ({"precision": {"uncured_error": None}}, None),
        (None, "70%"),
    ],
)
def test_an_uncured_error_is_shown_with_its_size(tmp_path, summary, shown):
    page = Page(write_run(tmp_path, [event(1, "inaccurate", 0.7)], summary))
    assert re.findall(r"relative error of (\S+) against fp32", page.source) == [shown] * bool(shown)

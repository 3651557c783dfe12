import dataclasses
from html.parser import HTMLParser

import pytest

from marin import run_steps
from marin.evaluate import Mean, Sample, Scores, SetScore, TaskScore
from marin.report import closing_table, read_report, report
from marin.report.findings import Findings
from marin.report.page import draw_charts, render_page
from marin.scaling import Method, fit, forecast, read_forecast
from marin.scaling.forecaster import predict
from tests.scaling.ladders import HERO, SIZES, fixed_ratio, history, recorded, recorded_rungs, run_curve, true_loss


def voyage(prefix, method=None, hero_factor=1.0):
    outlook = forecast("toy/forecast", fit("toy/fit", recorded_rungs(), method=method), HERO)
    page = report("toy/report", hero=recorded("toy/hero", HERO.params, hero_factor, [outlook]), forecast=outlook)
    outcome = run_steps([page], prefix=prefix, backend="inline")
    return outcome[page], read_forecast(outcome[outlook])


def scores(name, context, open_model=False):
    mean = Mean(loss=2.5, loss_se=None, bits_per_byte=0.875, bits_per_byte_se=0.0125)
    text = SetScore(**vars(mean), loss_with_ends=2.6, tokens=10, bytes=40, documents=2)
    shares = dict(accuracy=0.62, accuracy_se=0.05, normalised_accuracy=0.6, normalised_accuracy_se=0.05, chance=0.25)
    task = TaskScore(**shares, bits_per_byte=1, items=100, shots=5, truncated=7)
    tasks = {
        name: dataclasses.replace(task, overlapping=9, unseen=task, shape=name, first_prompt=name, first_answer=name)
    }
    return Scores(context=context, open_model=open_model, sets={name: text}, tasks=tasks, macro=mean, micro=mean)


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.attributes, self.text = [], set(), ""
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.attributes |= {name for name, _ in attributes}

    def handle_data(self, text):
        self.text += text


def test_a_miss_is_reported_as_it_is(tmp_path):
    result, outlook = voyage(tmp_path, hero_factor=1.1)

    data, outcome = read_report(result), 1.1 * true_loss(HERO.params, HERO.tokens)
    assert data["forecast"] == vars(outlook.final)
    assert data["final_loss"] == pytest.approx(outcome)
    assert data["error"] == pytest.approx(outlook.final.loss / outcome - 1)
    assert data["rung_losses"] == pytest.approx([true_loss(size, 20 * size) for size in SIZES])
    assert (data["extrapolation"], data["inside_interval"], data["refit"]) == (100, False, None)
    assert data["verdict"]["status"] == "behind"
    assert "Behind at the end" in (result.path / "report.html").read_text()
    assert (result.path / "ladder.pdf").read_bytes().startswith(b"%PDF")
    table = closing_table(result)
    assert f"{outcome:.4f}  (OUTSIDE the interval)" in table and table.endswith(str(result.path / "report.html"))


def test_a_later_fit_stands_beside_the_forecast_that_the_hero_started_under(tmp_path):
    _, first = voyage(tmp_path)

    result, later = voyage(tmp_path, Method("fixed-floor", floor=1.0))

    data = read_report(result)
    assert data["forecast"]["loss"] == first.final.loss != later.final.loss == data["refit"]["loss"]
    assert "by fixed-floor 1, after the hero started" in closing_table(result)
    assert f"{later.final.loss:.4f}" in (result.path / "report.html").read_text()


def test_the_page_stands_alone_and_keeps_names_as_text():
    name = "<script>x</script>"
    source = {"name": name, "share": 0.25, "tokens": 5e10, "epochs": 1.5}
    weight = {"name": name, "requested": 0.5, "realised": 0.25, "total_epochs": 8, "capped": True}
    cell = {"topic": 1, "quality": 1, "name": name, "share": 1.0, "samples": [{"source": name, "text": "</pre><img>"}]}
    composition = {
        "tokens": 1e6,
        "documents": 90,
        "methods": {"embedding": "hashed words", "quality": "a heuristic"},
        "sources": [source | {"read": 100, "documents": 90, "removed": {"near_duplicate": {"documents": 10}}}],
        **dict.fromkeys(("topics", "quality", "cells"), (cell,)),
    }
    findings = Findings(
        title=name,
        hero=history(HERO.params),
        latest=predict([*fixed_ratio(SIZES[:-1]), run_curve(SIZES[-1], name=name)], HERO),
        scores={"pretrain": scores(name, 32), "midtrain": scores(name, 32), name: scores(name, 1024, open_model=True)},
        completions=(Sample(name, "<b>\x1b[2J", ended=False),),
        mixtures=(
            {"phase": "pretrain", "sources": [], "weights": []},
            {"phase": "midtrain", "sources": [source], "weights": [weight]},
        ),
        composition=composition,
    )

    page = Page(render_page(findings, draw_charts(findings)))

    assert page.tags.count("svg") == 5
    assert "script" not in page.tags and not page.attributes & {"src", "href", "xlink:href"}
    assert page.text.count(name) >= 8
    assert f"The first prompt of {name}, whose shape is {name}, with" in page.text
    assert page.text.index("Before midtraining") < page.text.index("After midtraining")
    for shown in (
        "0.8750 ± 0.0125",
        "62.0% ± 5.0%",
        "The contexts differ",
        "open model, context 1,024",
        "without the overlap",
        "7 of 100 in " + name,
        "9 of 100 items in " + name,
        "<b>\\x1b[2J…",
        "25.0%",
        "not used",
        "25.0% (capped)",
        "Near duplicate",
        "</pre><img>",
        "not on record when the run started",
    ):
        assert shown in page.text

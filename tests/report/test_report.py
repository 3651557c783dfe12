import dataclasses
import json
import re
import shutil
from html.parser import HTMLParser
from pathlib import Path

import pytest
from markdown_it import MarkdownIt

from marin import run_steps
from marin.cli import main
from marin.evaluate import Estimate, Mean, Sample, Scores, SetScore, TaskScore, Written
from marin.evaluate.exports.model_card import outcome_blocks
from marin.executor import Store
from marin.executor.upkeep.catalog import find
from marin.report import closing_table, read_report, report
from marin.report.findings import ReportFindings
from marin.report.page import draw_charts, render_page
from marin.scaling import Method, fit, forecast, read_forecast
from marin.scaling.curves import curve_of
from marin.scaling.forecaster import predict
from marin.train import read_run
from tests.scaling.ladders import (
    HERO,
    SIZES,
    fixed_ratio,
    history,
    recorded,
    recorded_rungs,
    run_curve,
    save,
    true_loss,
)


def voyage(prefix, method=None, hero_factor=1.0, rung_factor=1.0):
    outlook = forecast("toy/forecast", fit("toy/fit", recorded_rungs(rung_factor), method=method), HERO)
    page = report("toy/report", hero=recorded("toy/hero", HERO.params, hero_factor, [outlook]), forecast=outlook)
    outcome = run_steps([page], prefix=prefix, backend="inline")
    return outcome[page], read_forecast(outcome[outlook])


def scores(name, context, open_model=False):
    mean = Mean(loss=2.5, loss_se=None, bits_per_byte=0.875, bits_per_byte_se=0.0125)
    text = SetScore(**vars(mean), loss_with_ends=2.6, tokens=10, bytes=40, documents=2)
    shares = dict(accuracy=0.62, accuracy_se=0.05, normalised_accuracy=0.6, normalised_accuracy_se=0.05, chance=0.25)
    task = TaskScore(**shares, bits_per_byte=1.25, items=100, shots=5, truncated=7)
    tasks = {
        name: dataclasses.replace(task, overlapping=9, unseen=task, shape=name, first_prompt=name, first_answer=name)
    }
    how = dict(samples=4, temperature=1, max_tokens=9, chat=not open_model, extract=None, metric=name, is_share=True)
    written = Written(**how, cut_off=3, unanswered=0, first_text=name)
    sums = dataclasses.replace(tasks[name], chance=0, bits_per_byte=None, written=written, unseen=None)
    tasks["sums"] = dataclasses.replace(sums, metrics={"pass@4": Estimate(0.875, 0.025)})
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


@pytest.fixture(scope="module")
def miss(tmp_path_factory):
    return voyage(tmp_path_factory.mktemp("miss"), hero_factor=1.1)


def test_a_miss_is_reported_as_it_is(miss):
    result, outlook = miss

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


def test_the_terminal_the_page_and_the_card_tell_the_same_bad_news(tmp_path, capsys):
    result, outlook = voyage(tmp_path, hero_factor=1.32, rung_factor=1.04)
    data = read_report(result)
    hero = read_run(Store(tmp_path).resolve(find(Store(tmp_path), "toy/report").result.start.inputs["hero"]))
    (tmp_path / "forecast.json").write_text(json.dumps(outlook.to_json()))
    capsys.readouterr()
    main(["track", save(tmp_path / "run.csv", [curve_of("hero", hero)]), "--forecast", str(tmp_path / "forecast.json")])
    places = {
        "track": capsys.readouterr().out,
        "terminal": closing_table(result),
        "page": Page((result.path / "report.html").read_text()).text,
        "card": Page(MarkdownIt().render("\n\n".join(outcome_blocks(hero, 0)))).text,
    }

    summary, caveats = data["verdict"]["summary"], data["verdict"]["caveats"]
    assert summary.startswith("Behind at the end") and f"{data['error']:+.2%}" in summary
    assert f"{data['backtest_error']:+.2%}" in caveats[0] and set(outlook.fit.notes) < set(caveats)
    assert "judged behind 19 times" in caveats[-1]
    inverse = f"{1 / (1 + data['error']) - 1:.2%}"[:-2]
    for place, text in places.items():
        assert all(sentence in text for sentence in (summary, *caveats)), place
        assert not re.search(rf"{inverse}\d?%", text), place


def test_a_report_of_the_first_release_gets_its_caveats_in_the_terminal(miss, tmp_path):
    store = Store(shutil.copytree(miss[0].content.prefix, tmp_path / "store"))
    result = store.resolve({"step": "toy/report", "key": find(store, "toy/report").key, "attempt": 1})
    expected, data = closing_table(result), read_report(result)
    del data["verdict"]["caveats"], data["verdict"]["summary"]
    (result.path / "report.json").write_text(json.dumps(data))
    assert closing_table(result) == expected

    shutil.rmtree(tmp_path / "store/toy/hero")
    assert "Verdict   Behind at the end" in closing_table(result)


@pytest.mark.slow
def test_the_report_says_what_was_trained(smoke):
    data = read_report("smoke/report", prefix=smoke.prefix)
    setup, store = data["setup"], Store(smoke.prefix)
    assert setup["Seed"] == "0" and setup["Shape"].startswith("width 32, layers 2, ")
    assert setup["Batch"].startswith("16 sequences of 32 tokens;")
    assert f"lr {read_run('smoke/hero', prefix=smoke.prefix).config['optimizer.lr']}," in setup["Learning rates"]
    assert setup["Tokenizer"].startswith("512 tokens, BPE trained on the corpus (data/corpus/tokenizer:")
    git = find(store, "smoke/hero/pretrain").result.start.environment["git"]
    assert setup["Commit"].startswith(git["commit"] if git else "none on record")
    page = Page(Path(find(store, "smoke/report").result.url, "report.html").read_text()).text
    card = Path(find(store, "smoke/export").result.url, "README.md").read_text()
    assert all(line in page for line in setup.values())
    assert data["verdict"]["summary"] in Page(MarkdownIt().render(card)).text


def test_a_later_fit_stands_beside_the_forecast_that_the_hero_started_under(tmp_path):
    _, first = voyage(tmp_path)

    result, later = voyage(tmp_path, Method("fixed-floor", floor=1.0))

    data = read_report(result)
    assert data["forecast"]["loss"] == first.final.loss != later.final.loss == data["refit"]["loss"]
    assert "by fixed-floor 1, after the hero started" in closing_table(result)
    assert f"{later.final.loss:.4f}" in (result.path / "report.html").read_text()


def test_a_run_without_midtraining_is_not_scored_as_before_it():
    latest = predict(fixed_ratio(SIZES), HERO)
    hero = dataclasses.replace(history(HERO.params), joins=[])
    findings = ReportFindings("", hero, latest, {"pretrain": scores("web", 32)})
    text = Page(render_page(findings, draw_charts(findings))).text
    assert "After pretraining" in text and "midtraining" not in text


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
    findings = ReportFindings(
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
        "1.2500",
        "87.5% ± 2.5%",
        "wrote 4 answers to each item, at temperature 1, in its chat template",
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

"""Every view, in headless Chromium, on the store of a real smoke run. `tab` fails a test on any console error."""

import html
import json
import re
import subprocess
import sys
from pathlib import Path

import pytest
from playwright.sync_api import expect

from marin.cli import main
from marin.data import read_composition
from marin.evaluate import read_samples, read_scores
from marin.report import read_report
from marin.train import read_run
from tests.browser import replay
from tests.browser.outputs import HOSTILE, launch, writing
from tests.browser.serving import serving

pytestmark = pytest.mark.slow
VOYAGE_CHARTS = 12


@pytest.fixture(scope="module")
def voyage(smoke):
    with serving(smoke.prefix) as site:
        yield site


def output(site, name):
    return site.store.output_of(site.store.current(name).result)


def follow(tab, name):
    with tab.expect_navigation():
        tab.locator("main").get_by_role("link", name=name, exact=True).first.click()


def figure(tab, label):
    return tab.locator(".figures > div").filter(has=tab.locator("dt", has_text=label)).locator("dd > span")


def drawn(tab, count):
    expect(tab.locator(".chart svg")).to_have_count(count)


def is_dark(tab):
    background = tab.evaluate("getComputedStyle(document.body).backgroundColor")
    return max(map(int, re.findall(r"\d+", background))) < 50


def quotations(smoke):
    """Text that the report quotes: documents of the corpus, and what the model wrote."""
    cells = read_composition("smoke/composition", prefix=smoke.prefix)["cells"]
    texts = [sample["text"] for cell in cells for sample in cell["samples"]]
    texts += [sample.completion for sample in read_samples("smoke/samples", prefix=smoke.prefix)]
    return [text[:60] for text in texts if len(text) > 30 and text[:60].isprintable()]


def test_the_front_page_and_the_scores_agree_with_the_report(voyage):
    report = read_report(output(voyage, "smoke/report"))
    assert f"Final loss {report['final_loss']:.4f} smoke/hero" in voyage.text()
    assert f"Verdict {report['verdict']['status'].capitalize()} at the end" in voyage.text()
    page = voyage.text("scores")
    for model in read_scores(output(voyage, "smoke/evaluate")).values():
        assert f"{model.bits_per_byte:.4f}" in page
        assert [name for name, task in model.tasks.items() if f"{task.accuracy:.1%}" not in page] == []
    assert voyage.request("/report?name=smoke/report")[1]["Content-Security-Policy"].startswith("sandbox")


def test_a_point_of_a_curve_leads_to_the_text_that_marin_batch_prints(voyage, tab, capsys):
    tab.goto(voyage.url("voyage"))
    drawn(tab, VOYAGE_CHARTS)
    tab.locator("[data-chart='train/grad_norm'] figure").click()
    follow(tab, "Open this update's batch")
    step = tab.locator("h1").inner_text().removeprefix("Update ")
    assert main(["batch", "smoke/hero", step, "--json", "--prefix", voyage.store.prefix]) == 0
    rows = json.loads(capsys.readouterr().out)["sequences"]
    excerpts = [document["excerpt"] for row in rows[:16] for document in row["documents"]]
    assert [text.strip() for text in tab.locator(".excerpt").all_text_contents()] == [
        text.strip() for text in excerpts if text
    ]
    expect(tab.locator("#rows h3").first).to_contain_text(f"Row 0 {rows[0]['source']},")
    follow(tab, rows[0]["source"])
    expect(tab.locator("#rows h2")).to_contain_text(
        f"of {sum(row['source'] == rows[0]['source'] for row in rows)} from"
    )


def test_from_the_front_page_to_a_checkpoints_arrays(voyage, tab):
    tab.goto(voyage.url())
    follow(tab, "Graph")
    expect(tab.locator(".graph [data-step]")).to_have_count(len(voyage.store.last_launch().steps))
    tab.locator("[data-step='smoke/hero/midtrain']").click()
    expect(tab.locator("#origin")).to_contain_text("smoke/hero/pretrain")
    expect(tab.locator("#origin")).to_contain_text("smoke/evaluate")
    expect(tab.locator("#config")).to_contain_text("optimizer.lr")
    run = read_run("smoke/hero", prefix=voyage.store.prefix)
    follow(tab, f"step-{run.total_steps}/")
    rows = tab.locator("tbody tr", has=tab.locator("code", has_text=re.compile("^model/")))
    values = [int(text.replace(",", "")) for text in rows.locator("td:nth-child(4)").all_inner_texts()]
    assert sum(values) == run.total_params


def test_the_voyage_agrees_with_the_report_and_overlays_runs(voyage, tab):
    report = read_report(output(voyage, "smoke/report"))
    tab.goto(voyage.url("voyage"))
    drawn(tab, VOYAGE_CHARTS)
    expect(figure(tab, "Forecast loss")).to_have_text(f"{report['forecast']['loss']:.4f}")
    expect(figure(tab, "Final loss")).to_have_text(f"{report['final_loss']:.4f}")
    expect(figure(tab, "Verdict")).to_have_text(report["verdict"]["status"].capitalize())
    expect(tab.locator("#forecast")).to_contain_text("Midtraining")
    tab.locator("#forecast .mark-symbol.role-mark path").last.hover()
    expect(tab.locator("#vg-tooltip-element")).to_contain_text("Outcome")

    follow(tab, "Overlay any runs")
    tab.get_by_role("checkbox", name="smoke/rung2").uncheck()
    assert "run=smoke/rung1:" in tab.url
    expect(tab.locator(".chart").first.locator(".mark-line path")).to_have_count(4)


def test_every_chart_of_the_report_can_be_saved_as_svg_and_pdf(voyage, tab):
    report = output(voyage, "smoke/report").path
    figures = (report / "report.html").read_text().count('<svg xmlns="http://www.w3.org/2000/svg"')
    assert figures >= 7
    for url in (voyage.url("step", name="smoke/report"), voyage.url("voyage")):
        tab.goto(url)
        expect(tab.locator("a[download]")).to_have_count(2 * figures)
    for kind in ("SVG", "PDF"):
        with tab.expect_download() as download:
            tab.get_by_role("link", name=f"Download ladder as {kind}").click()
        assert Path(download.value.path()).read_bytes() == (report / f"ladder.{kind.lower()}").read_bytes()


def test_the_composition_leads_to_sources_and_documents(voyage, tab):
    corpus = read_composition(output(voyage, "smoke/composition"))
    cell = next(cell for cell in corpus["cells"] if cell["tokens"])
    tab.goto(voyage.url("composition"))
    drawn(tab, 3)
    expect(tab.locator("#epochs tbody tr")).to_have_count(len(corpus["sources"]))
    expect(tab.locator("#curation tbody tr").first).to_contain_text(f"{corpus['sources'][0]['read']:,}")
    tab.locator(".heat td a").first.click()
    expect(tab.locator(".sample").first).to_have_text(cell["samples"][0]["text"])
    follow(tab, cell["sources"][0]["name"])
    expect(tab.locator("#removed")).to_contain_text("Held out")


def test_documents_beside_their_tokens_and_the_report_in_its_frame(voyage, tab):
    tab.goto(voyage.url("step", name="data/code/tokenize"))
    follow(tab, "Beside its input, data/code/curate")
    text = tab.locator("td.text").first.text_content().removesuffix("\u2026")
    pieces = tab.locator(".tokens").first.locator("span").all_text_contents()
    decoded = "".join(pieces[1:-1])  # without the markers of a document's ends
    assert len(pieces) > 5
    assert text[:200] == decoded[:200]

    tab.goto(voyage.url("files", path=voyage.path("smoke/report", "/report.html")))
    expect(tab.frame_locator("iframe").locator("h1")).to_have_text("smoke/hero")
    tab.goto(voyage.url("files", path=voyage.path("smoke/report", "/curve.svg")))
    assert tab.locator("img.stored").evaluate("image => image.naturalWidth") > 100


def test_a_phone_in_the_dark_scrolls_only_downwards(voyage, tab):
    tab.set_viewport_size({"width": 360, "height": 740})
    tab.emulate_media(color_scheme="dark")
    for url, charts in [
        (voyage.url("experiment", launch=voyage.store.last_launch().id), 0),
        (voyage.url("voyage"), VOYAGE_CHARTS),
        (voyage.url("overlay"), 11),
        (voyage.url(), 0),
        (voyage.url("scores"), 0),
        (voyage.url("batch", name="smoke/hero/midtrain", step=1), 0),
        (voyage.url("step", name="smoke/hero/pretrain"), 0),
        (voyage.url("composition"), 3),
        (voyage.url("files", path=voyage.path("smoke/fit", "/ladder.csv"), split=1), 0),
    ]:
        tab.goto(url)
        drawn(tab, charts)
        assert tab.evaluate("document.documentElement.scrollWidth") == 360, url
        assert is_dark(tab), url


def test_the_keyboard_reaches_a_step_of_the_graph(voyage, tab):
    tab.goto(voyage.url("experiment", launch=voyage.store.last_launch().id, q="smoke/fit"))
    for _ in range(30):
        tab.keyboard.press("Tab")
        if tab.locator("[data-step]:focus").count():
            break
    tab.keyboard.press("Enter")
    expect(tab.locator("h1")).to_have_text("smoke/fit")


def test_pages_follow_a_run_in_progress(smoke, site, tab, tmp_path):
    total = read_run("smoke/hero", prefix=smoke.prefix).total_steps
    gate = tmp_path / "gate"
    gate.write_text("0.3")
    tab.goto(site.url())
    expect(tab.locator("main")).to_contain_text("Nothing has been launched")
    arguments = [replay.__file__, smoke.prefix, gate, "--prefix", site.store.prefix, "--backend", "inline"]
    with subprocess.Popen([sys.executable, *map(str, arguments)], stderr=subprocess.PIPE, text=True) as driver:
        try:
            follow(tab, "Graph")
            hero = tab.locator("[data-step='live/hero/pretrain']")
            expect(hero).to_contain_text(re.compile("running (29|30)%"))
            expect(tab.locator("[data-step='live/last']")).to_have_attribute("data-state", "waiting")
            hero.click()
            expect(tab.locator("#attempts")).to_contain_text("preempted")
            gate.write_text("0.5")
            expect(tab.locator(".log")).to_contain_text(f"reached step {round(total / 2)}")

            tab.goto(site.url("voyage"))
            expect(figure(tab, "Tokens a second")).to_have_text("100")
            expect(figure(tab, "Time left")).to_have_text(re.compile(r"\dm\d\ds"))
            expect(tab.locator("#events")).to_contain_text(f"Restart{replay.RESTART_STEP}")
            expect(tab.locator("#forecast")).to_contain_text("Restart")
            wandb = tab.get_by_role("link", name="Weights & Biases")
            expect(wandb).to_have_attribute("href", replay.WANDB_URL)
            wandb.focus()
            dots = tab.locator("#forecast .chart").first.locator(".mark-symbol.role-mark path")
            expect(dots).to_have_count(10)
            gate.write_text("1")
            expect(dots).to_have_count(20)
            expect(figure(tab, "Final loss")).to_be_visible()
            expect(wandb).to_be_focused()
            expect(tab.locator("#connection")).to_be_empty()
            assert f"marin browse --prefix {site.store.prefix}" in driver.communicate()[1]
        finally:
            driver.kill()


def test_hostile_text_stays_text(site, tab):
    files = {
        "a.jsonl": json.dumps({HOSTILE: HOSTILE}),
        "a.txt": HOSTILE,
        '<b onclick="x">.csv': f"name\n{HOSTILE}",
        "a.html": "<h1>Stored</h1><script>document.body.append('ran'); parent.hacked = 1</script>",
    }
    steps = writing("out", files, facts={HOSTILE: HOSTILE}, say=HOSTILE), writing("bad", say=HOSTILE, fail=True)
    launch_id = launch(site, *steps)
    urls = [site.url("step", name="out"), site.url("step", name="bad"), site.url("experiment", launch=launch_id)]
    urls += [site.url("files", path=site.path("out", f"/{name}"), q="<img") for name in list(files)[:3]]
    for url in urls:
        tab.goto(url)
        expect(tab.locator("main")).to_contain_text(HOSTILE)
        assert tab.locator("main img, main script, main b").count() == 0

    tab.goto(site.url("files", path=site.path("out", "/a.html")))
    expect(tab.frame_locator("iframe").locator("body")).not_to_contain_text("ran", use_inner_text=True)
    assert tab.evaluate("window.hacked") is None
    tab.goto(site.url("raw", path=site.path("out", "/a.html")))
    assert (tab.inner_text("body"), tab.evaluate("window.origin")) == ("Stored", "null")
    assert all("sandboxed" in complaint for complaint in tab.complaints)
    tab.complaints.clear()


def test_the_published_site_works_without_a_server(smoke, tab, tmp_path):
    assert main(["publish", str(tmp_path), "--prefix", str(smoke.prefix)]) == 0
    pages = {path.name: path.read_text() for path in tmp_path.glob("*.html")}
    links = {link for page in pages.values() for link in re.findall(r'(?:href|src)="([^"#]+)', page)}
    assert [link for link in links if not (tmp_path / link).is_file()] == []
    assert [name for name, page in pages.items() if str(smoke.prefix) in page or 'class="sample"' in page] == []
    assert [name for name, page in pages.items() if 'id="problem"' in page] == []

    assert [text for text in quotations(smoke) for page in pages.values() if text in html.unescape(page)] == []

    tab.emulate_media(color_scheme="dark")
    tab.goto(Path(tmp_path, "index.html").as_uri())
    expect(tab.locator("#about")).to_contain_text("Small models, the rungs")
    loss = f"{read_run('smoke/hero', prefix=smoke.prefix).final_loss:.4f}"
    expect(figure(tab, "Final loss").first).to_have_text(loss)
    follow(tab, "Report")
    expect(tab.locator("dl")).to_contain_text(loss)
    assert is_dark(tab)
    assert tab.locator("svg > rect").first.evaluate("paper => getComputedStyle(paper).fill") == "none"
    follow(tab, "\u2190 All experiments")
    follow(tab, "Scores")
    expect(tab.locator("table.scores").first).to_be_visible()
    tab.go_back()
    follow(tab, "Voyage")
    drawn(tab, VOYAGE_CHARTS)
    follow(tab, "Overlay any runs")
    tab.get_by_role("checkbox", name="smoke/rung2").uncheck()
    tab.get_by_role("combobox", name="Axis").select_option("flops")
    tab.reload()
    expect(tab.locator(".chart").first.locator(".mark-line path")).to_have_count(4)
    tab.get_by_role("link", name="Data").click()
    tab.locator(".heat td a").first.click()
    expect(tab.locator("#samples")).to_contain_text("were not published")


def test_samples_are_published_when_asked_for(smoke, tmp_path):
    assert main(["publish", str(tmp_path), "--prefix", str(smoke.prefix), "--samples"]) == 0
    assert any('class="sample"' in path.read_text() for path in tmp_path.glob("slice-*.html"))
    report = html.unescape(next(tmp_path.glob("report-*.html")).read_text())
    assert quotations(smoke)
    assert [text for text in quotations(smoke) if text not in report] == []

"""A published site names no folder of the machine that made it."""

import dataclasses
import html
from pathlib import Path

import pytest

from data_browser.privacy import without_machine_paths
from marin import ExecutorStep, unhashed
from marin.cli import main
from marin.data.data_file import load_data_file
from marin.data.reading.step import read
from tests.browser.outputs import launch
from tests.browser.serving import words


@dataclasses.dataclass(frozen=True)
class Paths:
    text: str
    path: Path
    weights: dict[str, float]
    command: str
    cache: str = unhashed("")


def open_text(config, ctx):
    print(f"Reading {config.text} and {config.cache}/index")
    Path(config.text).read_text()


@pytest.mark.slow
@pytest.mark.parametrize("flags", [[], ["--logs", "--samples"]], ids=["plain", "with_logs"])
def test_no_published_page_has_a_path_of_the_machine(site, tmp_path, flags):
    for name in ("Private Letters (2020)", "private-letters"):
        folder = tmp_path / name / "a-folder-with-a-long-and-private-name"
        folder.mkdir(parents=True)
        (folder / "mail.jsonl").write_text(f'{{"text": "{len(name)} letters"}}\n')
        (folder / "data.yaml").write_text("sources: {mail: {url: mail.jsonl}}")
        mail = read("mail", load_data_file(folder / "data.yaml").sources["mail"])
        weights = {f"{folder}/a/x.txt": 1.0, f"{folder}/b/x.txt": 2.0}
        config = Paths(f"{folder}/missing.txt", folder / "y", weights, f"sort -T{folder}/z", f"{folder}/cache")
        steps = mail, ExecutorStep("paths", open_text, config, facts={"from": f"file://{folder}/mail.jsonl"})
        launch(site, *steps)
    assert str(folder / "mail.jsonl") in site.text("step", name="mail")

    assert main(["publish", str(tmp_path / "site"), "--prefix", site.store.prefix, *flags]) == 0
    pages = [page.read_text() for page in (tmp_path / "site").glob("*.html")]
    text = " ".join([*map(words, pages), *map(html.unescape, pages)])
    private = [tmp_path.name, "rivate", "Letters", "a-folder", str(Path(__file__).parents[2]), str(tmp_path.parent)]
    assert [word for word in private if word in text] == []
    assert "files source \u2026/mail.jsonl" in text
    assert ("No such file or directory: '\u2026/missing.txt'" in text) == bool(flags)


@pytest.mark.parametrize(
    ("text", "published"),
    [
        ("<td>/mnt/corpus/*.jsonl</td>", "<td>\u2026/*.jsonl</td>"),
        ("File &#34;/opt/My Code/run.py&#34;, line 3", "File &#34;\u2026/run.py&#34;, line 3"),
        ("PATH=/a/bin:/b/c/tools, ~/notes/a.txt", "PATH=\u2026/bin:\u2026/tools, \u2026/a.txt"),
        ("in /home/someone and (/Users/someone/)", "in ~ and (~/)"),
        ("file:///srv/r&amp;d/a.csv", "\u2026/a.csv"),
        ("gs://bucket/*/a/b https://host.example:80/a/b smoke/hero/pretrain 3 / 4 </p></div>", None),
        ('<pre class="sample" tabindex="0">#!/usr/bin/env python /usr/lib/a</pre>', None),
        ('<img src="data:image/jpeg;base64,/9j/4AAQ">', None),
    ],
)
def test_paths_are_shortened_and_nothing_else(site, text, published):
    assert without_machine_paths(text, site.store) == (published or text)

"""A corpus of many shards in which every fate is planted, and the ways in which tests read a table of documents."""

import html
import json
import random
import re
import time
import zlib

from marin.data import DataSpec, Task, prepare
from tests.browser.outputs import HOSTILE
from tests.browser.serving import words
from tests.data.corpora import prose, write_source

WIKI = prose(9, 4, (150, 200))
QUESTION = "Which of the harbour pilots first charted the northern shoals by night?"
QUOTED = " ".join(WIKI[1].split()[40:75])


def _web():
    texts = prose(1, 200)
    texts[5] = WIKI[0]
    texts[7] += f"\n\n{QUOTED}\n\nThat is all."
    texts[9] += f" {QUESTION}"
    texts[11] = f"{HOSTILE} {texts[11]}"
    texts[13] += (
        " Die Straße zum Cafe\u0301 isn\u2019t (a+b)* long. 東京の\n天気 O\ufb03ce \ufb02ow, \ufb01le sta\ufb00"
    )
    texts[-2] = " ".join(prose(2, 30)) + " The last\n  Lighthouse keeper"
    return texts


WEB = _web()
NEAR = WEB[30].replace(WEB[30].split()[20], "altered", 1)
# A copy, a near copy and a copy of that, copies of two documents that go for other reasons, and shards full of copies.
CRAWL = [WEB[20], NEAR, NEAR, WEB[5] + " And more.", WEB[7], *WEB[100:160], *prose(3, 40)]
# Their lengths in bytes and in tokens are all the same, so only their tokens tell them apart.
ALIKE = [" " + " ".join(random.Random(seed).sample(WIKI[3].split()[:12], 12)) for seed in range(60)]
LATE = [*prose(4, 2), NEAR]


def by_checksum(texts):
    return [zlib.crc32(text.encode()) for text in texts]


def planted_corpus(folder):
    sources = {"web": write_source(folder, "web", WEB), "crawl": write_source(folder, "crawl", CRAWL)}
    sources["alike"] = write_source(folder, "alike", ALIKE, curate=False)
    sources["late"] = write_source(folder, "late", LATE, midtrain_only=True)
    items = [{"question": "What is two and two?", "choices": ["3", "4"], "answer": 1}]
    items.append({"question": QUESTION, "choices": ["the first", "the second"], "answer": 0})
    (folder / "quiz.jsonl").write_text("".join(json.dumps(item) + "\n" for item in items))
    sets = {"wiki": write_source(folder, "wiki", WIKI), "quiz": Task(str(folder / "quiz.jsonl"))}
    spec = DataSpec(sources, eval=sets, classifier=by_checksum, shard_megabytes=0.02)
    return prepare(spec, vocab_size=400, topics=3)


def settled(site, view="source", **query):
    """A page once it has stopped updating itself."""
    deadline = time.monotonic() + 120
    while "data-live" in (page := site.html(view, **query)):
        assert time.monotonic() < deadline, words(page)
    return page


def rows_in(page):
    return re.findall(r'<tr>\s*<th scope="row" class="n">.*?</tr>', page, re.S)


def numbers_in(page):
    """Of the listed documents, from 0."""
    return [int(re.search(r"row=(\d+)", row)[1]) - 1 for row in rows_in(page)]


def marks_in(page):
    return [html.unescape(text) for text in re.findall("<mark>(.*?)</mark>", page, re.S)]


def count_in(page):
    return words(re.search(r'<p id="count".*?</p>', page, re.S)[0])


def every_number(site, **query):
    found = []
    while numbers := numbers_in(settled(site, **query, start=len(found))):
        found += numbers
        if len(numbers) < 25:
            break
    return found

"""Sources on the Hugging Face hub: the real client, and a stand-in with commits behind a faulty proxy."""

import hashlib
import json
import re
from http.server import ThreadingHTTPServer
from urllib.parse import parse_qs, unquote, urlsplit

import pytest

from marin.executor import Store
from tests.data.stand_ins import FileServer
from tests.executor.stories import text_of
from tests.faulty_proxy import FaultyProxy, serving

pytestmark = pytest.mark.slow

FIRST, SECOND = "1" * 40, "2" * 40
URL = "hf://datasets/lab/web/*.txt"


class Hub(FileServer):
    """The data set `lab/web`, whose files lie in one folder. Its `main` is the last of `server.commits`."""

    def do_POST(self):
        paths = parse_qs(self.rfile.read(int(self.headers["Content-Length"])).decode())["paths"]
        self.wfile.write(self.answer(paths))

    def answer(self, paths=None):
        route = r"(?:/api)?/datasets/lab/web(?:/(revision|tree|paths-info|resolve)/([^/]+)/?(.*))?"
        if not (asked := re.fullmatch(route, unquote(urlsplit(self.path).path))):
            return self.send(401, b"", {"X-Error-Code": "RepoNotFound"})
        kind, revision, name = asked.groups()
        commit = list(self.server.commits)[-1] if revision in (None, "main") else revision
        if commit not in self.server.commits:
            return self.send(404, b"", {"X-Error-Code": "RevisionNotFound"})
        self.server.files = files = self.server.commits[commit]
        if kind == "resolve":
            return self.send(403, b"", {"X-Error-Code": "GatedRepo"}) if self.server.gated else self.send_file(name)
        entries = [
            {"type": "file", "path": path, "size": len(data), "oid": hashlib.sha1(data).hexdigest()}
            for path, data in files.items()
            if paths is None or path in paths
        ]
        reply = entries if kind in ("tree", "paths-info") else {"id": "lab/web", "sha": commit}
        return self.send(200, json.dumps(reply).encode())


@pytest.fixture
def hub():
    with serving(ThreadingHTTPServer(("127.0.0.1", 0), Hub)) as server:
        server.commits, server.gated = {FIRST: {"b.txt": b"b", "c.txt": b"c"}}, False
        with serving(FaultyProxy(f"127.0.0.1:{server.server_port}")) as server.proxy:
            yield server


@pytest.fixture
def start(hub, drivers, tmp_path):
    def run(steps, *flags, before="", backend="inline"):
        settings = {
            "HF_ENDPOINT": hub.proxy.url,
            "HF_HOME": str(tmp_path / "hub"),
            "HF_TOKEN": "",
            "HF_HUB_OFFLINE": "",
        }
        flags = "--prefix", tmp_path / "store", "--backend", backend, *flags
        return drivers.start(drivers.script(steps, before), *flags, environment=settings | {"no_proxy": "127.0.0.1"})

    return run


def test_a_run_reads_the_commit_that_it_began_with_through_faults(hub, start, stage, tmp_path):
    steps = f"[stage.step('read', train, source({URL!r}, pin='1'), count=1)]"
    stage.cue("break 1")
    assert start(steps).wait() == 1
    hub.commits[SECOND] = {"a.txt": b"a", "b.txt": b"B", "c.txt": b"c"}
    hub.proxy.faults |= {"GET /api": 502, "/tree/": 429, r"b\.txt": 502, r"c\.txt": "cut the reply"}
    for flags, text, commit in (((), "bc", FIRST), (("--rerun", "read"), "aBc", SECOND)):
        stage.cued("break 1") and stage.uncue("break 1")
        start(steps, *flags).succeeds()
        result = Store(tmp_path / "store").current("read").result
        (recorded,) = result.start.inputs.values()
        assert (text_of(result.content), recorded["commit"], recorded["url"]) == (text, commit, URL)
    assert set(hub.proxy.faults) <= {"GET /api"}


def test_a_file_is_read_in_large_blocks_at_the_commit_that_was_planned(hub, start, tmp_path):
    count = """
    def count(config, ctx):
        with config.inputs[0].files[0].open("rb") as file:
            (ctx.output / "out.txt").write_text(str(sum(map(len, iter(lambda: file.read(1 << 16), b"")))))
    """
    hub.commits[FIRST] = {"large.txt": bytes(60 << 20)}
    start(f"[stage.step('read', count, source({URL!r}))]", before=count).succeeds()
    result = Store(tmp_path / "store").current("read").result
    assert text_of(result.content) == str(60 << 20)
    assert [found["commit"] for found in result.start.inputs.values()] == [FIRST]
    assert hub.proxy.count(r"GET .*large\.txt") == hub.proxy.count(rf"GET .*{FIRST}/large\.txt") == 2 * 3


@pytest.mark.parametrize(
    ("url", "pin", "sentence"),
    [
        (URL, "1", "lab/web is gated or private on the Hugging Face hub: accept its terms"),
        ("hf://datasets/lab/wbe/*.txt", None, "The hub shows no repository for hf://datasets/lab/wbe"),
        ("hf://datasets/lab/web@v9/*.txt", "1", "The hub has no such branch, tag or commit"),
    ],
)
def test_a_data_set_that_cannot_be_read_is_refused_at_launch(hub, start, stage, url, pin, sentence):
    hub.gated = True
    driver = start(f"[stage.step('read', write, stage.step('first').output, source({url!r}, pin={pin!r}))]")
    assert driver.wait() == 2
    assert sentence in driver.output.splitlines()[-1] and "Traceback" not in driver.output
    assert stage.notes("first") == []


def test_a_step_shows_and_outlasts_an_outage_that_only_its_shards_meet(hub, start, stage, tmp_path):
    mapping = """
    def fetch(argument, folder):
        stage.note("fetching")
        wait_until(lambda: stage.cued("go"))
        (folder / "text").write_bytes(argument.read_bytes())

    def mapping(config, ctx):
        ctx.map_parts(fetch, {"first": config.inputs[0].files[0]})
    """
    driver = start(f"[stage.step('read', mapping, source({URL!r}, pin='1'))]", before=mapping, backend="ray")
    stage.wait_for("fetching")
    hub.proxy.outage = 502
    stage.cue("go")
    driver.wait_to_print("waiting for the Hugging Face hub (HTTP 502)")
    hub.proxy.outage = None
    driver.succeeds()
    (attempt,) = Store(tmp_path / "store").current("read").attempts
    assert [file.read_text() for file in attempt.content.files] == ["b"]

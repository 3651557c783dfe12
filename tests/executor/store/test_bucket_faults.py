"""A bucket that refuses requests, loses replies and limits rewrites: a proxy on loopback in front of the emulator."""

import http.client
import re
import threading
import time
from collections import defaultdict
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from itertools import pairwise

import pytest

from marin import run_steps
from marin.executor import Store
from tests.executor.stories import begin, text_of, train, write

pytestmark = pytest.mark.slow


class Relay(BaseHTTPRequestHandler):
    def do_GET(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        upload = re.search(rb'"name": "([^"]+)"', body)
        request = f"{self.command} {upload[1].decode() if upload else self.path}"
        self.server.times[request].append(time.monotonic())
        pattern = next((pattern for pattern in list(self.server.faults) if re.search(pattern, request)), None)
        fault = self.server.faults.pop(pattern, None)
        if isinstance(fault, int):
            return self.reply(fault, b'{"error": {"code": %d, "message": "later"}}' % fault)
        upstream = http.client.HTTPConnection(self.server.upstream)
        upstream.request(self.command, self.path, body, {**self.headers, "Host": self.server.upstream})
        response = upstream.getresponse()
        if fault != "lose the reply":
            self.reply(response.status, response.read(), response.getheader("Location"))
        upstream.close()

    do_POST = do_DELETE = do_GET

    def reply(self, status, body, location=None):
        self.send_response(status)
        if location:  # where the rest of a resumable upload goes
            self.send_header("Location", location)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *args):
        pass


@pytest.fixture
def proxy(gcs_prefix, gcs_emulator, monkeypatch):
    server = ThreadingHTTPServer(("127.0.0.1", 0), Relay)
    server.socket.listen(128)
    server.upstream, server.faults, server.times = gcs_emulator.removeprefix("http://"), {}, defaultdict(list)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    monkeypatch.setenv("STORAGE_EMULATOR_HOST", f"http://127.0.0.1:{server.server_port}")
    yield server
    server.shutdown()
    server.server_close()


def test_the_run_goes_on_through_refusals_and_lost_replies(gcs_prefix, proxy, stage):
    proxy.faults |= {
        r"POST .*start\.json": "lose the reply",
        r"POST .*end\.json": "lose the reply",
        r"POST .*out\.txt": 429,
        r"GET .*end\.json": 503,
    }
    second = stage.step("second", write, stage.step("first", train, count=1).output)
    assert text_of(run_steps([second], prefix=gcs_prefix)[second]) == "1"
    assert proxy.faults == {}
    assert [attempt.status for attempt in Store(gcs_prefix).current("first").attempts] == ["done"]


def test_no_object_is_rewritten_within_a_second(gcs_prefix, proxy, stage, monkeypatch):
    def chatter(config, ctx):
        begin(config, ctx)
        for number in range(300):
            print(number)
            ctx.progress(number, 300)
            time.sleep(0.01)

    monkeypatch.setenv("MARIN_LEASE_SECONDS", "1")
    monkeypatch.setattr("marin.executor.worker.logs._UPLOAD_SECONDS", 0.1)
    run_steps([stage.step("chatter", chatter)], prefix=gcs_prefix)
    rewritten = {request: times for request, times in proxy.times.items() if request.startswith("POST") and times[1:]}
    assert {request.rpartition("/")[2] for request in rewritten} == {"1.beat", "step.00000.log"}
    assert min(later - earlier for times in rewritten.values() for earlier, later in pairwise(times)) > 1


def test_a_cached_step_costs_two_requests(gcs_prefix, proxy, stage):
    chain = [stage.step("step0", train, count=1)]
    for number in range(1, 6):
        chain.append(stage.step(f"step{number}", write, chain[-1].output))
    run_steps(chain[3:], prefix=gcs_prefix)
    proxy.times.clear()
    assert run_steps(chain[3:], prefix=gcs_prefix).ran == []
    for step in chain:
        assert sum(len(times) for request, times in proxy.times.items() if step.name in request) == 2

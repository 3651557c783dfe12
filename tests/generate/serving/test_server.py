"""Many clients, clients that leave, and who may ask."""

import contextlib
import http.client
import json
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

from marin import MarinError
from marin.generate.sampler import Sampler
from tests.generate.serving.served import SLOTS, serving


class Steps:
    """Watches the sampler's steps, and can hold them up."""

    def __init__(self, monkeypatch):
        self.open, self.moved, self.error, step = threading.Event(), [], None, Sampler.step
        self.open.set()

        def watched(sampler):
            assert self.open.wait(60)
            if self.error:
                raise self.error
            self.moved.append(step(sampler))
            return self.moved[-1]

        monkeypatch.setattr(Sampler, "step", watched)

    @contextlib.contextmanager
    def held(self):
        self.moved.clear()
        self.open.clear()
        try:
            yield
        finally:
            self.open.set()


@pytest.fixture
def steps(monkeypatch):
    return Steps(monkeypatch)


def sent(site, **body):
    """A connection whose request is on its way."""
    connection = http.client.HTTPConnection(site.url.removeprefix("http://"), timeout=60)
    connection.request("POST", "/v1/completions", json.dumps({"prompt": "a", "temperature": 0} | body))
    return connection


def test_fifty_clients_at_once_get_what_they_would_get_alone(site, steps):
    def ask(number):
        settings = dict(max_tokens=2 + number % 7, seed=number, temperature=number % 3 / 2, top_p=1 - number % 4 / 5)
        if number % 2:
            return site.chat("?" * (number % 30), logprobs=True, **settings).choices
        return site.complete("!" * number, echo=True, logprobs=number % 3, **settings).choices

    alone = list(map(ask, range(50)))
    with ThreadPoolExecutor(50) as clients:
        with steps.held():
            together = clients.map(ask, range(50))
            while sum(site.http.get("/health").json().values()) < 50:
                time.sleep(0.01)
        assert list(together) == alone
    assert max(map(len, steps.moved)) == SLOTS


@pytest.mark.parametrize("stream", [False, True])
def test_the_work_of_clients_that_left_is_dropped(site, steps, stream):
    with steps.held():
        running = sent(site, n=SLOTS, max_tokens=50_000, stream=stream)
        site.wait_for(running=SLOTS)
        queued = sent(site, n=3, stream=stream)
        site.wait_for(waiting=3)
        running.close()
        queued.close()
        site.wait_for(waiting=0)
    site.wait_for(running=0)
    assert len(steps.moved) == 1
    assert site.complete("a", max_tokens=2).usage.completion_tokens == 2


def test_a_request_with_many_choices_holds_up_no_other(site, steps):
    with steps.held():
        many = sent(site, n=40, max_tokens=1)
        site.wait_for(waiting=40 - SLOTS)
        one = sent(site, prompt="later", max_tokens=1)
        site.wait_for(waiting=41 - SLOTS)
    assert (one.getresponse().status, many.getresponse().status) == (200, 200)
    assert 6 in [len(completion.request.prompt) for completion in steps.moved[1]]


def test_a_full_queue_refuses_until_it_has_room(model, steps):
    with serving(model, queue=2) as site:
        with steps.held():
            first = sent(site, n=SLOTS + 2)
            site.wait_for(waiting=2)
            with pytest.raises(openai.RateLimitError, match="its queue holds 2") as refused:
                site.complete("a", stream=True)
        assert refused.value.response.headers["Retry-After"] == "1"
        assert first.getresponse().status == 200
        assert site.complete("a").choices
        with pytest.raises(openai.BadRequestError, match="7 choices, and this server holds 6"):
            site.complete("a", n=7)


def test_a_body_over_the_limit_is_refused_whether_or_not_it_states_its_length(site):
    for content in (b" " * 4_000_001, iter([b" " * 100_000] * 41)):
        response = site.http.post("/v1/completions", content=content)
        assert (response.status_code, response.json()["error"]["code"]) == (413, "request_too_large")


def test_a_failed_step_fails_its_requests_and_no_later_one(site, steps):
    steps.error = MarinError("The logits are not finite.")
    with pytest.raises(openai.InternalServerError, match="not finite"):
        site.complete("a")
    with pytest.raises(openai.APIError, match="not finite"):
        list(site.complete("a", stream=True))
    steps.error = None
    assert site.complete("a").choices


def test_clients_are_told_when_the_server_stops(model, steps):
    with serving(model) as site, steps.held():
        waiting = sent(site)
        site.wait_for(running=1)
        site.server.should_exit = True
        response = waiting.getresponse()
        assert (response.status, json.load(response)["error"]["type"]) == (503, "server_error")


def test_only_known_hosts_and_their_pages_are_answered_and_only_with_the_key(model):
    with serving(model, hosts=["Models.example", "http://page.example:3000/", "[fd00::1]:80"], key="sesame") as site:

        def status(method="GET", **headers):
            response = site.http.request(method, "/v1/models", headers={"Authorization": "Bearer sesame"} | headers)
            assert response.is_success or response.json()["error"]["message"]
            return response.status_code

        assert [status(Host=host) for host in ("localhost:1", "[::1]:1", "models.example", "[fd00::1]")] == [200] * 4
        assert status(Origin="http://page.example:3000") == 200
        assert [status(Host=host) for host in ("localhost.rebound.example", "a@localhost", "")] == [400] * 3
        assert [status(Origin=page) for page in ("http://localhost:3000", "https://other.example", "null")] == [
            200,
            403,
            403,
        ]
        assert [status(Authorization=given) for given in ("", "Bearer sesam", "sesame")] == [401] * 3
        asking = {"Origin": "http://localhost:3000", "Access-Control-Request-Method": "POST"}
        assert site.http.options("/v1/completions", headers=asking).headers["Access-Control-Allow-Origin"] == "*"
        assert site.complete("a").choices
        with pytest.raises(openai.AuthenticationError):
            site.client.with_options(api_key="other").models.list()

"""The server on a free loopback port, and the ways in which tests look at it."""

import contextlib
import html
import http.client
import re
import threading
from urllib.parse import urlencode

import uvicorn

from data_browser.server import create_app
from data_browser.store import ConfinedStore
from marin.basics.listening import listen


class Site:
    def __init__(self, store, port):
        self.store, self.port = store, port

    def url(self, view="", **query):
        return f"http://127.0.0.1:{self.port}/{view}?{urlencode(query, doseq=True)}"

    def request(self, target, method="GET", headers=None):
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", self.port, timeout=120)) as connection:
            connection.request(method, target, headers=headers or {})
            response = connection.getresponse()
            return response.status, response.headers, response.read().decode(errors="replace")

    def html(self, view="", status=200, **query):
        found, _, body = self.request(f"/{view}?{urlencode(query, doseq=True)}")
        assert found == status, words(body)
        return body

    def text(self, view="", status=200, **query):
        return words(self.html(view, status, **query))

    def path(self, step, below=""):
        """Of a step's output, as the file viewer names it."""
        return self.store.path_of(self.store.current(step).result.url) + below


def words(page):
    return " ".join(html.unescape(re.sub("<[^>]*>", " ", re.sub("</?(mark|wbr)>", "", page))).split())


@contextlib.contextmanager
def serving(prefix):
    store, listener = ConfinedStore(prefix), listen("127.0.0.1", [0])
    config = uvicorn.Config(create_app(store), log_config=None, lifespan="off", ws="none", timeout_graceful_shutdown=1)
    server = uvicorn.Server(config)
    thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
    site = Site(store, listener.getsockname()[1])
    thread.start()
    try:
        yield site
    finally:
        server.should_exit = True
        thread.join()

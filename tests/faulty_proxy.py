"""A proxy on loopback that stands between a client and its server, and fails as a test tells it to."""

import contextlib
import http.client
import re
import threading
import time
from collections import defaultdict
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class FaultyProxy(ThreadingHTTPServer):
    """A fault is an HTTP status, a status with a message, "hang up", "hang", "lose the reply" or "cut the reply"."""

    request_queue_size = 128

    def __init__(self, upstream):
        super().__init__(("127.0.0.1", 0), _Relay)
        self.upstream = upstream.removeprefix("http://")
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.faults = {}  # a pattern -> the fault of the next request that matches it
        self.outage = None  # the fault of every request
        self.times = defaultdict(list)  # of each request, by its method and its path or object
        self.closing = threading.Event()

    def down_for(self, seconds, fault="hang up"):
        self.outage = fault
        threading.Timer(seconds, setattr, [self, "outage", None]).start()

    def count(self, pattern):
        return sum(len(times) for request, times in list(self.times.items()) if re.search(pattern, request))


@contextlib.contextmanager
def serving(server):
    with server:
        threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
        try:
            yield server
        finally:
            getattr(server, "closing", threading.Event()).set()
            server.shutdown()


class _Relay(BaseHTTPRequestHandler):
    def do_GET(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        upload = re.search(rb'"name": ?"([^"]+)"', body)
        request = f"{self.command} {upload[1].decode() if upload else self.path}"
        self.server.times[request].append(time.monotonic())
        pattern = next((pattern for pattern in list(self.server.faults) if re.search(pattern, request)), None)
        fault = self.server.outage or self.server.faults.pop(pattern, None)
        if fault == "hang":
            self.server.closing.wait()
        if fault in ("hang", "hang up"):
            return
        if isinstance(fault, int | tuple):
            status, message = fault if isinstance(fault, tuple) else (fault, "later")
            return self.reply(status, {}, f'{{"error": {{"code": {status}, "message": "{message}"}}}}'.encode())
        with contextlib.closing(http.client.HTTPConnection(self.server.upstream)) as upstream:
            upstream.request(self.command, self.path, body, {**self.headers, "Host": self.server.upstream})
            response = upstream.getresponse()
            headers, content = dict(response.getheaders()), response.read()
        if fault != "lose the reply":
            self.reply(response.status, headers, content, cut=fault == "cut the reply")

    do_POST = do_PUT = do_DELETE = do_HEAD = do_GET

    def reply(self, status, headers, body, cut=False):
        self.send_response(status)
        for name, value in ({"Content-Length": len(body)} | headers).items():
            if name.lower() not in ("transfer-encoding", "connection", "date", "server"):
                self.send_header(name, value)
        self.end_headers()
        with contextlib.suppress(ConnectionError):
            self.wfile.write(body[: len(body) // 2] if cut else body)

    def log_message(self, *args):
        pass

"""A tiny random Llama that has a chat template, and its server on a free loopback port."""

import contextlib
import json
import os
import re
import subprocess
import sys
import threading
import time

import httpx
import openai
from tokenizers import Tokenizer

from marin.basics.listening import listen, url_of
from marin.generate.serving.batching import Batcher
from marin.generate.serving.replies import Served
from marin.generate.serving.server import Server
from tests.model.open_folders import write_model

SLOTS = 4
TEMPLATE = (
    "{% for message in messages %}<|turn|>{{ message.role[0] }}:{{ message.content }}<|done|>{% endfor %}"
    "{% if add_generation_prompt %}<|turn|>a:{% endif %}"
)


def write_chat_model(folder):
    """It has a token for each byte and a context of 64, so much of what it writes is parts of characters."""
    tokenizer = Tokenizer.from_file(str(write_model(folder, "llama") / "tokenizer.json"))
    tokenizer.add_special_tokens(["<|turn|>", "<|done|>"])
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps({"chat_template": TEMPLATE}))
    return folder


class Site:
    def __init__(self, url, server, key):
        self.url, self.server = url, server
        self.http = httpx.Client(base_url=url, trust_env=False, timeout=120)
        self.client = openai.OpenAI(base_url=f"{url}/v1", api_key=key or "none", max_retries=0)

    def complete(self, prompt, **settings):
        return self.client.completions.create(model="tiny", prompt=prompt, **settings)

    def chat(self, *turns, **settings):
        roles = ["user", "assistant"] * len(turns)
        messages = [{"role": role, "content": text} for role, text in zip(roles, turns, strict=False)]
        return self.client.chat.completions.create(model="tiny", messages=messages, **settings)

    def wait_for(self, **counts):
        while not counts.items() <= self.http.get("/health").json().items():
            time.sleep(0.01)


@contextlib.contextmanager
def serving(model, *, queue=512, truncate=False, hosts=(), key=None):
    batcher = Batcher(model, SLOTS, queue)
    server = Server(Served(model, "tiny", truncate), batcher, hosts, key)
    with listen("127.0.0.1", [0]) as listener:
        site = Site(url_of(listener), server, key)
        thread = threading.Thread(target=server.run, args=([listener],))
        thread.start()
        try:
            with site.http, site.client:
                yield site
        finally:
            server.should_exit = True
            thread.join()


@contextlib.contextmanager
def command_serving(*words, **variables):
    """`marin serve` in a process of its own, and the URL that it prints."""
    command = [sys.executable, "-m", "marin", "serve", *map(str, words), "--port", "0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=os.environ | variables) as process:
        try:
            yield process, re.search(r"http://\S+", process.stdout.readline())[0]
        finally:
            process.terminate()

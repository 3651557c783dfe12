"""`marin serve` and `marin chat`."""

import io
import os
import signal
import socket
import sys

import openai
import pytest

from marin.cli import main
from marin.evaluate import load_export
from marin.generate.conversations import Conversations
from marin.generate.requests import Request
from marin.generate.sampler import Sampler
from tests.generate.serving.served import command_serving


@pytest.mark.slow
def test_the_command_serves_until_ctrl_c(folder):
    with command_serving(folder, "--name", "mine", "--slots", 4, MARIN_API_KEY="sesame") as (process, url):
        client = openai.OpenAI(base_url=url, api_key="sesame", max_retries=0)
        assert url.startswith("http://127.0.0.1:")
        assert client.completions.create(model="mine", prompt="a", max_tokens=2, seed=0).usage.total_tokens == 4
        with pytest.raises(openai.AuthenticationError):
            client.with_options(api_key="other").models.list()
        process.send_signal(signal.SIGINT)
        assert process.wait() == 130


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--host", "0.0.0.0"], "Give --api_key"),
        (["--host", ""], "Give --api_key"),
        (["--api_key", ""], "key is empty"),
        (["--slots", "0"], "at least 1"),
        (["--port", "70000"], "port 70000"),
    ],
)
def test_bad_flags_are_refused_before_the_model_is_looked_for(flags, words, capsys, monkeypatch):
    monkeypatch.delenv("MARIN_API_KEY", raising=False)
    assert main(["serve", "no/model", "--port", "0", *flags]) == 2
    assert words in capsys.readouterr().err


def test_a_port_that_is_taken_is_named(capsys):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        assert main(["serve", "no/model", "--port", str(port)]) == 2
    assert f"port {port}: Address already in use" in capsys.readouterr().err


def test_a_model_can_be_given_another_context(folder, capsys):
    long = load_export(folder, context=131_072)
    assert long.context == long.sampler().context == 131_072
    assert Request([0], max_tokens=Conversations(long).room([0])).max_tokens == 100_000
    for flag, words in (("--context=1", "2 or more"), ("--max_tokens=0", "at least 1")):
        assert main(["chat", str(folder), flag]) == 2
        assert words in capsys.readouterr().err


@pytest.fixture
def chat(model, monkeypatch, capsys):
    monkeypatch.setattr("marin.cli.chat.load_text_model", lambda arguments: model)
    monkeypatch.setattr("marin.cli.chat.for_terminal", lambda text: text.replace("\n", "\\n"))

    def talk(typed, *flags, terminal=False, status=0):
        monkeypatch.setattr(sys, "stdin", given := io.TextIOWrapper(io.BytesIO(typed.encode()), "utf-8"))
        given.isatty = lambda: terminal
        assert main(["chat", "tiny", "--max_tokens", "6", *flags]) == status
        printed = capsys.readouterr()
        return [line.replace("\\n", "\n") for line in printed.out.split("\n")[:-1]], printed.err

    return talk


def test_chat_says_what_the_server_would(chat, site):
    def served(*turns):
        return site.chat(*turns, max_tokens=6, temperature=0.8, top_p=0.95, seed=5).choices[0].message.content

    (first, second, anew), _ = chat("\ufeffHi\r\n\nA\\\nB\n/clear\nHi\n/exit\nunheard\n", "--seed", "5")
    assert (first, second, anew) == (served("Hi"), served("Hi", first, "A\nB"), first)


def test_chat_forgets_the_oldest_turns_when_the_context_is_full(chat):
    answers, notes = chat(f"{'a' * 30}\n{'b' * 30}\n")
    assert answers[1:] == chat("b" * 30)[0]
    assert "no longer sees the earliest 2 turns" in notes


def test_ctrl_c_stops_an_answer_and_not_the_conversation(chat, monkeypatch):
    steps, step = [], Sampler.step

    def interrupted_once(sampler):
        steps.append(sampler.busy)
        if len(steps) == 1:
            os.kill(os.getpid(), signal.SIGINT)
        return step(sampler)

    monkeypatch.setattr(Sampler, "step", interrupted_once)
    answers, _ = chat("Hi\nAgain\n", terminal=True)
    assert (len(answers), len(steps)) == (2, 1 + 6)

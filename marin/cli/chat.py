"""`marin chat`: a conversation with any model, in the terminal."""

from __future__ import annotations

import argparse
import contextlib
import dataclasses
import signal
import sys
from collections.abc import Iterator
from typing import TYPE_CHECKING

from marin.basics.formatting import plural
from marin.basics.text import BYTE_ORDER_MARK
from marin.cli.common import add_command, plain
from marin.cli.generate import add_model_arguments, for_terminal, load_text_model
from marin.errors import MarinError
from marin.generate.requests import Request

if TYPE_CHECKING:
    from marin.generate.text_model import TextModel

_HELP = "/clear starts again, and /exit or Ctrl-D leaves. Ctrl-C stops an answer. End a line with \\ to add another."


def add_parsers(subparsers: argparse._SubParsersAction) -> None:
    parser = add_command(subparsers, "chat", chat)
    add_model_arguments(parser, "MODEL")
    parser.add_argument("--system", metavar="TEXT", help="a system message to begin with")
    parser.add_argument("--max_tokens", type=int, help="of each answer (default: the rest of the context)")
    parser.add_argument("--temperature", type=float, default=0.8, help="0 takes the likeliest token (default: 0.8)")
    parser.add_argument("--top_p", type=float, default=0.95, help="the probability to keep (default: 0.95)")
    parser.add_argument("--top_k", type=int, help="keep this many of the likeliest tokens (default: all)")
    parser.add_argument("--seed", type=int, default=0, help="default: 0")
    parser.add_argument("--stop", action="append", default=[], metavar="TEXT", help="end an answer before this text")


def chat(arguments: argparse.Namespace) -> None:
    """Talk to a model in the terminal.

    Each line of standard input is one of your turns. Only the answers go to standard output.
    """
    if arguments.max_tokens == 0:
        raise MarinError("--max_tokens is 0. Make it at least 1, or leave it out for the rest of the context.")
    names = ("max_tokens", "temperature", "top_p", "top_k", "seed", "stop")
    settings = Request([0], **{name: value for name in names if (value := getattr(arguments, name)) is not None})
    talk = _Talk(load_text_model(arguments), settings, arguments)
    for text in _turns():
        if text.strip() == "/exit":
            return
        if text.strip() == "/clear":
            talk.turns.clear()
        elif text.strip():
            try:
                talk.answer(text)
            except MarinError as error:
                if not sys.stdin.isatty():
                    raise
                _note(str(error))


class _Talk:
    def __init__(self, model: TextModel, settings: Request, arguments: argparse.Namespace) -> None:
        from marin.generate.conversations import NO_TEMPLATE, Conversations

        self._model, self._context = model, model.context
        self._settings, self._max_tokens, self._seed = settings, arguments.max_tokens, arguments.seed
        self._conversations, self._sampler = Conversations(model), model.sampler(slots=1)
        self._system = [{"role": "system", "content": arguments.system}] if arguments.system else []
        self.turns: list[dict[str, str]] = []
        if self._conversations.template is None:
            _note(NO_TEMPLATE)

    def answer(self, text: str) -> None:
        """Prints the answer as it is written. One that Ctrl-C stopped stays in the conversation as far as it came."""
        from marin.generate.conversations import seeds_for

        question = {"role": "user", "content": text}
        ids = self._prompt(question)
        max_tokens = self._max_tokens or self._conversations.room(ids)
        (seed,) = seeds_for(self._model, self._seed, ids)
        request = dataclasses.replace(self._settings, prompt=ids, max_tokens=max_tokens, seed=seed)
        completion, shown = self._sampler.submit(self._conversations.for_one_turn(request)), ""
        with _interruptions() as interrupted:
            while not completion.finish and not interrupted:
                self._sampler.step()
                content = self._conversations.content(completion.text)
                print(for_terminal(content[len(shown) :]), end="", flush=True)
                shown = content
        print(flush=True)
        if not completion.finish:
            self._sampler.cancel(completion)
        elif completion.finish == "length":
            _note(f"The answer was cut at {plural(max_tokens, 'token')}. --max_tokens sets that.")
        if interrupted and not sys.stdin.isatty():
            raise KeyboardInterrupt
        self.turns += [question, {"role": "assistant", "content": shown}]

    def _prompt(self, question: dict[str, str]) -> list[int]:
        """The conversation's ids. Its oldest turns are forgotten until the context has room for an answer."""
        longest, had = self._context - min(self._max_tokens or self._context, self._context // 4), len(self.turns)
        while len(ids := self._conversations.prompt([*self._system, *self.turns, question])) > longest and self.turns:
            del self.turns[:2]
        if forgotten := had - len(self.turns):
            _note(f"The context is full, so the model no longer sees the earliest {plural(forgotten, 'turn')}.")
        if len(ids) > self._context:
            _note(f"The prompt has {len(ids):,} tokens, and the model sees only the last {self._context:,}.")
        return ids


@contextlib.contextmanager
def _interruptions() -> Iterator[list[int]]:
    """A first Ctrl-C is only added to the list, since the sampler cannot go on from the middle of a step."""
    seen: list[int] = []

    def record(number: int, _: object) -> None:
        seen.append(number)
        signal.signal(signal.SIGINT, usual)

    usual = signal.signal(signal.SIGINT, record)
    try:
        yield seen
    finally:
        signal.signal(signal.SIGINT, usual)


def _turns() -> Iterator[str]:
    if at_terminal := sys.stdin.isatty():
        import readline  # noqa: F401  (importing it gives `input` editing and a history)

        _note(_HELP)
    sys.stdin.reconfigure(errors="replace")  # type: ignore[union-attr]
    prompts = ("> ", "  ") if at_terminal and sys.stdout.isatty() else ("", "")
    lines: list[str] = []
    with contextlib.suppress(EOFError):
        while True:
            line = input(prompts[bool(lines)]).removeprefix(BYTE_ORDER_MARK).removesuffix("\r")
            lines.append(line.removesuffix("\\"))
            if not line.endswith("\\"):
                yield "\n".join(lines)
                lines = []
    if lines:
        yield "\n".join(lines)


def _note(text: str) -> None:
    print(plain(text), file=sys.stderr)

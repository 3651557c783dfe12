"""The two endpoints: what a request asks of the sampler, and how the answer is written, whole or in chunks."""

from __future__ import annotations

import secrets
import time
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from marin.data.tokens.messages import checked_messages
from marin.errors import MarinError
from marin.generate.conversations import Conversations, seeds_for
from marin.generate.requests import Request
from marin.generate.serving.batching import Progress
from marin.generate.serving.protocol import MOST_CHOICES, ApiError, Body, ChatBody, CompletionBody
from marin.generate.serving.spelling import Offsets, Spelling

if TYPE_CHECKING:
    from marin.generate.text_model import TextModel

MOST_REQUEST_TOKENS = 1_000_000
_SHORT_TEXT = 250_000  # characters, which any model's tokenizer may be given
_IMPOSSIBLE = -9999.0  # JSON has no infinity, and this is what OpenAI writes for it

type Json = dict[str, Any]
type Alternatives = Sequence[tuple[int, float]]


class Served:
    """The model, under the name that clients call it by. With `truncate` a long prompt loses its start."""

    def __init__(self, model: TextModel, name: str, truncate: bool = False) -> None:
        self.model, self.name, self.truncate = model, name, truncate
        self.conversations, self.spelling = Conversations(model), Spelling(model.tokenizer)
        self.created = int(time.time())
        # A longer text cannot fit the context, and tokenizing it would hold up every client for seconds.
        self.longest_text = max(_SHORT_TEXT, model.context * max(map(len, model.tokenizer.get_vocab())))

    def check_name(self, name: str) -> None:
        if name != self.name:
            message = f"There is no model {name[:200]!r} here. This server's is {self.name!r}."
            raise ApiError(message, 404, param="model", code="model_not_found")


class Reply(ABC):
    """The answer to one request. `requests` has one for the sampler for each choice."""

    prefix: str
    kinds: tuple[str, str]  # OpenAI's names for the whole answer and for a chunk
    prompt_field: str

    def __init__(self, served: Served, body: Body) -> None:
        served.check_name(body.model or served.name)
        self.served, self.body = served, body
        self._id, self._created = f"{self.prefix}-{secrets.token_hex(12)}", int(time.time())
        self._latest: dict[int, Progress] = {}
        self._prompt_tokens = 0
        self.requests: list[Request] = []

    @abstractmethod
    def _choice(self, before: Progress | None, now: Progress) -> Json:
        """What a choice has gained since `before`: its text and its log-probabilities."""

    def _ask(self, ids: list[int], max_tokens: int, alternatives: int, score_prompt: bool = False) -> None:
        """Adds the choices of one prompt. Their draws do not depend on the request's other prompts."""
        body, model, context = self.body, self.served.model, self.served.model.context
        if len(ids) > context and not self.served.truncate:
            raise self._too_long(f"{len(ids):,}. Shorten it, or start the server with --truncate")
        so_far = sum(len(each.prompt) + each.max_tokens for each in self.requests)
        if (so_far + body.n * (len(ids) + max_tokens)) * (1 + alternatives) > MOST_REQUEST_TOKENS:
            raise ApiError(
                f"The request is for over {MOST_REQUEST_TOKENS:,} tokens, counting each choice's prompt, `max_tokens` "
                "and alternatives in `logprobs`. Split it."
            )
        seed = secrets.randbits(32) if body.seed is None else body.seed % 2**64
        first = Request(
            ids[-context - score_prompt :],  # the last token of a scored prompt is predicted from a whole context
            max_tokens=max_tokens,
            temperature=body.temperature if body.top_p else 0,
            top_p=body.top_p or 1,
            top_k=body.top_k if body.top_k > 0 else None,
            stop=body.stops,
            top_logprobs=alternatives,
            prompt_logprobs=score_prompt,
        )
        self.requests += [replace(first, seed=own) for own in seeds_for(model, seed, ids, body.n)]
        self._prompt_tokens += len(first.prompt)

    def _check_size(self, characters: int) -> None:
        if characters > self.served.longest_text:
            raise self._too_long(f"{characters:,} characters. Shorten it")

    def _too_long(self, size: str) -> ApiError:
        message = f"This model's maximum context length is {self.served.model.context:,} tokens, and the prompt has"
        return ApiError(f"{message} {size}.", param=self.prompt_field, code="context_length_exceeded")

    def note(self, progress: Progress) -> None:
        self._latest[progress.index] = progress

    def whole(self) -> Json:
        """The answer, once every choice's last progress has been noted."""
        choices = [self._numbered(None, self._latest[index]) for index in range(len(self.requests))]
        return self._envelope(choices) | {"usage": self._usage()}

    def chunks(self, progress: Progress) -> Iterator[Json]:
        """What to stream for a choice that has moved: nothing, while its new text is held back."""
        before = self._latest.get(progress.index)
        if before is None or progress.finish or progress.text != before.text:
            self.note(progress)
            yield self._envelope([self._numbered(before, progress)])

    def last_chunks(self) -> Iterator[Json]:
        if self.body.stream_options.include_usage:
            yield self._envelope([]) | {"usage": self._usage()}

    def _numbered(self, before: Progress | None, now: Progress) -> Json:
        reason = {None: None, "length": "length"}.get(now.finish, "stop")
        return {"index": now.index, **self._choice(before, now), "finish_reason": reason}

    def _envelope(self, choices: list[Json]) -> Json:
        kind, name = self.kinds[self.body.stream], self.served.name
        return {"id": self._id, "object": kind, "created": self._created, "model": name, "choices": choices}

    def _usage(self) -> Json:
        read, written = self._prompt_tokens, sum(progress.tokens for progress in self._latest.values())
        return {"prompt_tokens": read, "completion_tokens": written, "total_tokens": read + written}


def _new_tokens(before: Progress | None, now: Progress) -> list[tuple[int, float, Alternatives]]:
    """Each new token's id, log-probability and alternatives."""
    done, asked = now.completion, now.completion.request.top_logprobs
    places = range(before.tokens if before else 0, now.tokens)
    return [(done.ids[at], done.logprobs[at], done.top[at] if asked else ()) for at in places]


def _finite(logprob: float) -> float:
    return max(float(logprob), _IMPOSSIBLE)


@dataclass(frozen=True)
class _Given:
    """A prompt as the client gave it. `ids` lack the start token if the server added it."""

    text: str
    ids: list[int]


class CompletionReply(Reply):
    prefix, kinds, prompt_field = "cmpl", ("text_completion", "text_completion"), "prompt"
    body: CompletionBody

    def __init__(self, served: Served, content: bytes) -> None:
        super().__init__(served, body := CompletionBody.parse(content))
        if (choices := len(body.prompts) * body.n) > MOST_CHOICES:
            message = f"The request is for {choices:,} choices (prompts times `n`). Ask for at most {MOST_CHOICES}."
            raise ApiError(message, param="prompt")
        self._given: list[_Given] = []
        self._offsets: dict[int, Offsets] = {}
        for prompt in body.prompts:
            ids = self._read_text(prompt) if isinstance(prompt, str) else self._read_ids(prompt)
            self._ask(ids, body.max_tokens, body.logprobs or 0, body.echo and body.logprobs is not None)

    def _read_text(self, text: str) -> list[int]:
        self._check_size(len(text))
        # A client that decodes its own tokens, or renders a chat template, spells the start token out.
        rest = text.removeprefix(self.served.spelling.name(self.served.model.bos_id))
        ids = self.served.model.encode(rest)
        self._given.append(_Given(text, ids[1:] if rest == text else ids))
        return ids

    def _read_ids(self, ids: list[int]) -> list[int]:
        size = self.served.model.network.shape.vocab_size
        if (bad := next((token for token in ids if not 0 <= token < size), None)) is not None:
            message = f"The prompt has the id {bad}. This model's are from 0 to {size - 1}: use its own tokenizer."
            raise ApiError(message, param="prompt")
        self._given.append(_Given(self.served.spelling.decode(ids), ids))
        return ids

    def _choice(self, before: Progress | None, now: Progress) -> Json:
        given, echoes = self._given[now.index // self.body.n], self.body.echo and before is None
        text = given.text * echoes + now.text[len(before.text) if before else 0 :]
        if self.body.logprobs is None:
            return {"text": text, "logprobs": None}
        spelling = self.served.spelling
        tokens: list[tuple[int, Any, Any]] = [*_new_tokens(before, now)]
        counter = self._offsets.setdefault(now.index, Offsets(spelling, len(given.text)))
        offsets = counter.of(token for token, _, _ in tokens)
        if echoes:
            tokens, offsets = self._echo(given, now) + tokens, spelling.offsets_in(given.text, given.ids) + offsets
        logprobs = {
            "tokens": [spelling.name(token) for token, _, _ in tokens],
            "token_logprobs": [None if logprob is None else _finite(logprob) for _, logprob, _ in tokens],
            "top_logprobs": [None if each[1] is None else self._by_name(*each) for each in tokens],
            "text_offset": offsets,
        }
        return {"text": text, "logprobs": logprobs}

    def _echo(self, given: _Given, now: Progress) -> list[tuple[int, Any, Any]]:
        """The prompt's tokens. The first has no log-probability, and nor have those that were cut off."""
        done = now.completion
        tops = done.prompt_top if self.body.logprobs else [()] * len(done.prompt_logprobs)
        scored = [*zip(done.request.prompt[1:], done.prompt_logprobs, tops, strict=True)]
        unscored = max(1, len(given.ids) - len(scored))
        kept = scored[len(scored) + unscored - len(given.ids) :]
        return [(token, None, None) for token in given.ids[:unscored]] + kept

    def _by_name(self, token: int, logprob: float, alternatives: Alternatives) -> dict[str, float]:
        """The alternatives and the token itself. Where two have one spelling, the likelier stands."""
        named: dict[str, float] = {}
        for each, value in (*alternatives, (token, logprob)):
            named.setdefault(self.served.spelling.name(each), _finite(value))
        return named


class ChatReply(Reply):
    prefix, kinds, prompt_field = "chatcmpl", ("chat.completion", "chat.completion.chunk"), "messages"
    body: ChatBody

    def __init__(self, served: Served, content: bytes) -> None:
        super().__init__(served, body := ChatBody.parse(content))
        if body.top_logprobs and not body.logprobs:
            raise ApiError("`top_logprobs` needs `logprobs`. Make that true.", param="top_logprobs")
        try:
            self._check_size(sum(len(message["content"]) for message in checked_messages(body.messages)))
            ids = served.conversations.prompt(body.messages)
        except ApiError:
            raise
        except MarinError as error:
            raise ApiError(str(error), param="messages") from None
        self._ask(
            ids, body.max_completion_tokens or body.max_tokens or served.conversations.room(ids), body.top_logprobs
        )
        self.requests = [served.conversations.for_one_turn(request) for request in self.requests]

    def _choice(self, before: Progress | None, now: Progress) -> Json:
        content_of = self.served.conversations.content
        content = content_of(now.text)[len(content_of(before.text)) if before else 0 :]
        message = {"content": content} if before else {"role": "assistant", "content": content}
        logprobs = None
        if self.body.logprobs:
            tokens = [
                self._token(token, logprob) | {"top_logprobs": [self._token(*each) for each in alternatives]}
                for token, logprob, alternatives in _new_tokens(before, now)
            ]
            logprobs = {"content": tokens[:-1] if now.finish == "end" else tokens}  # the end is not in the message
        return {"delta" if self.body.stream else "message": message, "logprobs": logprobs}

    def _token(self, token: int, logprob: float) -> Json:
        spelling = self.served.spelling
        return {"token": spelling.name(token), "logprob": _finite(logprob), "bytes": list(spelling.bytes_of(token))}

"""What the sampler is asked, and what it answers. Planning imports this, so it needs no JAX."""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, Literal, NamedTuple

from marin.errors import MarinError

MOST_TOKENS = 100_000
MOST_TOP_LOGPROBS = 20

type Alternatives = list[tuple[int, float]]  # ids with their log-probabilities, likeliest first


@dataclass(frozen=True)
class Request:
    """A sequence to continue. What it gets depends on these fields and on the model alone."""

    prompt: Sequence[int]
    _: KW_ONLY
    max_tokens: int = 48  # 0 only scores the prompt
    temperature: float = 1.0  # 0 takes the likeliest token
    top_p: float = 1.0  # only the likeliest tokens that together have this probability
    top_k: int | None = None
    seed: int | tuple[int, ...] = 0
    stop: Sequence[str] = ()  # the text ends before the first of these
    end_ids: Collection[int] | None = None  # the tokens that end the text. None: the model's own
    top_logprobs: int = 0  # how many of the likeliest tokens to list at each position
    prompt_logprobs: bool = False

    def __post_init__(self) -> None:
        settings, seeds = vars(self), self.seed if isinstance(self.seed, tuple) else (self.seed,)
        _check_choice(settings, fewest_tokens=0)
        _require(settings, "seed", all(_is_within(seed, 0, math.inf) for seed in seeds), "a whole number, 0 or more")
        is_few = _is_within(self.top_logprobs, 0, MOST_TOP_LOGPROBS)
        _require(settings, "top_logprobs", is_few, f"a whole number from 0 to {MOST_TOP_LOGPROBS}")


@dataclass(eq=False)
class Completion:
    """What has been written for a request so far. The sampler adds to it at each step, until `finish` is set."""

    request: Request
    ids: list[int] = field(default_factory=list)  # every token that was drawn, an end token included
    # The text only ever grows: half a character, or what may be the start of a stop string, is held back.
    text: str = ""
    finish: Literal["end", "stop", "length", "cancelled"] | None = None
    # These have an entry for each of `ids`. `logprobs` and `top` are the model's own, whatever the request's settings.
    logprobs: list[float] = field(default_factory=list)
    top: list[Alternatives] = field(default_factory=list)
    tempered_logprobs: list[float] = field(default_factory=list)  # at the request's temperature, before any cut
    entropies: list[float] = field(default_factory=list)  # of that same distribution, in nats
    # With `prompt_logprobs`, these have an entry for each token of the prompt but its first.
    prompt_logprobs: list[float] = field(default_factory=list)
    prompt_top: list[Alternatives] = field(default_factory=list)


class Score(NamedTuple):
    """How likely a continuation is, and whether each of its tokens is the model's first guess."""

    logprob: float
    greedy: bool


def check_sampling(settings: Mapping[str, Any]) -> None:
    """Refuse settings that `sample` and `generate` cannot use."""
    _check_choice(settings, fewest_tokens=1)
    _require(settings, "seed", _is_within(settings["seed"], 0, 2**32 - 1), "a whole number from 0 to 2^32 - 1")


def check_prompt(prompt: str) -> None:
    if not isinstance(prompt, str):
        raise MarinError(f"A prompt must be text, and one is {prompt!r}.")
    try:
        prompt.encode()
    except UnicodeEncodeError as error:
        raise MarinError(f"The prompt is not valid Unicode at character {error.start + 1}. Give it as UTF-8.") from None


def _check_choice(settings: Mapping[str, Any], *, fewest_tokens: int) -> None:
    tokens, temperature, top_p, top_k = (settings[name] for name in ("max_tokens", "temperature", "top_p", "top_k"))
    is_few = _is_within(tokens, fewest_tokens, MOST_TOKENS)
    _require(settings, "max_tokens", is_few, f"a whole number from {fewest_tokens} to {MOST_TOKENS:,}")
    _require(settings, "temperature", _is_within(temperature, 0, 100, int | float), "a number from 0 to 100")
    _require(settings, "top_p", _is_within(top_p, 0, 1, int | float) and top_p > 0, "above 0 and at most 1")
    _require(settings, "top_k", top_k is None or _is_within(top_k, 1, math.inf), "a whole number above 0")
    stop = settings.get("stop", ())
    is_list = isinstance(stop, list | tuple) and all(isinstance(text, str) for text in stop)
    _require(settings, "stop", is_list and all(stop), "a list of texts, none of them empty")


def _require(settings: Mapping[str, Any], name: str, holds: bool, wanted: str) -> None:
    if not holds:
        raise MarinError(f"{name} is {settings[name]!r}. Make it {wanted}.")


def _is_within(value: Any, low: float, high: float, kind: Any = int) -> bool:
    return isinstance(value, kind) and not isinstance(value, bool) and low <= value <= high

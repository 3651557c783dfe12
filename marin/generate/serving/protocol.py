"""The requests of OpenAI's API, as far as Marin answers them, and its errors.

A field's description completes the sentence "Make it ...", which is how a bad value is reported.
"""

import json
from typing import Annotated, Any, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from marin.errors import MarinError
from marin.executor.options import suggestion
from marin.generate.requests import MOST_TOKENS, MOST_TOP_LOGPROBS

MOST_CHOICES = 128
MOST_STOPS, LONGEST_STOP = 64, 1000

# These describe a request to OpenAI's accounts and caches, or matter only with tools. They change no answer.
_IGNORED = {
    "metadata",
    "parallel_tool_calls",
    "prompt_cache_key",
    "prompt_cache_retention",
    "safety_identifier",
    "service_tier",
    "store",
    "user",
}
# What Marin does not do, with the values that ask for nothing. Front ends send those as a matter of course.
_NEUTRAL: dict[str, list[Any]] = {
    "best_of": [1],
    "frequency_penalty": [0],
    "function_call": ["none", "auto"],
    "functions": [[]],
    "logit_bias": [{}],
    "min_p": [0],
    "modalities": [["text"]],
    "presence_penalty": [0],
    "reasoning_effort": ["none"],
    "repetition_penalty": [1],
    "response_format": [{"type": "text"}],
    "suffix": [""],
    "tool_choice": ["none", "auto"],
    "tools": [[]],
}


class ApiError(MarinError):
    """A request that fails. `param` is the field at fault, and `code` is OpenAI's name for the cause."""

    def __init__(self, message: str, status: int = 400, *, param: str | None = None, code: str | None = None) -> None:
        super().__init__(message)
        self.status, self.param, self.code = status, param, code

    @property
    def body(self) -> dict[str, Any]:
        kind = {429: "rate_limit_error"}.get(self.status, "invalid_request_error")
        kind = "server_error" if self.status >= 500 else kind
        return {"error": {"message": str(self), "type": kind, "param": self.param, "code": self.code}}


def _whole(default: int | None, low: int, high: int) -> Any:
    return Field(default, ge=low, le=high, description=f"a whole number from {low:,} to {high:,}")


def _switch() -> Any:
    return Field(False, description="true or false")


def _listed(**settings: Any) -> Any:
    """For a list. Checking ends at the first fault, where a long list of the wrong kind would have a million."""
    return Field(fail_fast=True, **settings)


type _Stop = Annotated[str, Field(max_length=LONGEST_STOP)]
type _Ids = Annotated[list[int], _listed(min_length=1)]


class StreamOptions(BaseModel):
    include_usage: bool | None = None


class Body(BaseModel):
    """What both endpoints take."""

    model_config = ConfigDict(strict=True, allow_inf_nan=False)

    model: str = Field("", description="the name that /v1/models gives")
    temperature: float = Field(1.0, ge=0, le=2, description="a number from 0 to 2")
    top_p: float = Field(1.0, ge=0, le=1, description="a number from 0 to 1")
    top_k: int = Field(0, ge=-1, lt=2**31, description="a whole number, or 0 for all tokens")
    n: int = _whole(1, 1, MOST_CHOICES)
    seed: int | None = Field(None, ge=-(2**63), lt=2**64, description="a whole number of at most 64 bits")
    stop: _Stop | Annotated[list[_Stop], _listed(max_length=MOST_STOPS)] = Field(
        [], description=f"a text or a list of up to {MOST_STOPS}, each of at most {LONGEST_STOP:,} characters"
    )
    stream: bool = _switch()
    stream_options: StreamOptions = Field(StreamOptions(), description='an object such as {"include_usage": true}')

    @property
    def stops(self) -> list[str]:
        return list(filter(None, [self.stop] if isinstance(self.stop, str) else self.stop))

    @classmethod
    def parse(cls, content: bytes) -> Self:
        given = {name: value for name, value in _json_object(content).items() if value is not None}
        if given.get("best_of") == given.get("n"):  # all the choices that are drawn are returned
            given.pop("best_of", None)
        for name in [name for name in given if name not in cls.model_fields and name not in _IGNORED]:
            cls._check_neutral(name, given[name])
        try:
            return cls.model_validate(given)
        except ValidationError as error:
            name = str(error.errors()[0]["loc"][0])
            found = _shown(given[name]) if name in given else "missing"
            raise ApiError(f"`{name}` is {found}. Make it {cls.model_fields[name].description}.", param=name) from None

    @classmethod
    def _check_neutral(cls, name: str, value: Any) -> None:
        if name not in _NEUTRAL:
            name = name[:80]
            message = f"This endpoint takes no `{name}`. Leave it out.{suggestion(name, list(cls.model_fields))}"
            raise ApiError(message, param=name, code="unknown_parameter")
        if value not in _NEUTRAL[name]:
            message = f"`{name}` is not supported. Leave it out, or make it {_shown(_NEUTRAL[name][0])}."
            raise ApiError(message, param=name, code="unsupported_parameter")


class CompletionBody(Body):
    prompt: str | _Ids | Annotated[list[str], _listed(min_length=1)] | Annotated[list[_Ids], _listed(min_length=1)] = (
        Field(description="a text, a list of token ids, or a list of either kind")
    )
    max_tokens: int = _whole(16, 0, MOST_TOKENS)
    echo: bool = _switch()
    logprobs: int | None = _whole(None, 0, MOST_TOP_LOGPROBS)

    @property
    def prompts(self) -> list[Any]:
        is_single = isinstance(self.prompt, str) or isinstance(self.prompt[0], int)
        return [self.prompt] if is_single else list(self.prompt)


class ChatBody(Body):
    messages: Annotated[list[dict[str, Any]], _listed(min_length=1)] = Field(
        description='a list such as [{"role": "user", "content": "Hello"}]'
    )
    max_tokens: int | None = _whole(None, 1, MOST_TOKENS)
    max_completion_tokens: int | None = _whole(None, 1, MOST_TOKENS)
    logprobs: bool = _switch()
    top_logprobs: int = _whole(0, 0, MOST_TOP_LOGPROBS)


def _json_object(content: bytes) -> dict[str, Any]:
    try:
        given = json.loads(content)
        json.dumps(given, ensure_ascii=False).encode()  # JSON can spell half of a surrogate pair, which is no text
    except UnicodeError:
        raise ApiError("The request has text that is not valid Unicode. Send it as UTF-8.") from None
    except (ValueError, RecursionError) as error:
        raise ApiError(f"The request's body cannot be read as JSON ({error}). Send one JSON object.") from None
    if not isinstance(given, dict):
        raise ApiError(f"The request's body is {_shown(given)}. Send one JSON object.")
    return given


def _shown(value: Any) -> str:
    text = json.dumps(value, ensure_ascii=False)
    return text if len(text) <= 80 else f"{text[:77]}..."

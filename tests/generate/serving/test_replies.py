"""What the real `openai` client gets from the server."""

import copy
import json

import numpy as np
import openai
import pytest
from openai.types.chat import ChatCompletion
from scipy.special import log_softmax
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from marin.generate.requests import Request
from marin.generate.serving.spelling import Spelling
from tests.generate.serving.served import SLOTS, serving


def streamed_texts(chunks, count):
    texts, reasons = [""] * count, [[] for _ in range(count)]
    for choice in (choice for chunk in chunks for choice in chunk.choices):
        texts[choice.index] += choice.delta.content if hasattr(choice, "delta") else choice.text
        reasons[choice.index] += filter(None, [choice.finish_reason])
    return texts, reasons


def test_the_model_is_listed(site):
    (listed,) = site.client.models.list()
    assert (listed.id, listed.max_model_len) == ("tiny", 64)
    assert site.client.models.retrieve("tiny") == listed


def test_a_completion_is_what_the_model_generates(site, model):
    answer = site.complete("Once", max_tokens=12, temperature=0.8, top_p=0.9, seed=8)
    (request,) = model.requests(["Once"], max_tokens=12, temperature=0.8, top_p=0.9, top_k=None, seed=8)
    (expected,) = model.sampler(SLOTS).run([request])
    assert (answer.choices[0].text, answer.choices[0].finish_reason) == (expected.text, "length")
    assert (answer.usage.prompt_tokens, answer.usage.completion_tokens, answer.usage.total_tokens) == (5, 12, 17)


def test_choices_differ_from_each_other_and_repeat_only_with_a_seed(site, model):
    def texts(prompt, **settings):
        return [choice.text for choice in site.complete(prompt, n=2, **settings).choices]

    both = texts(["Once", "Twice"], seed=-3)
    assert len(set(both)) == 4
    assert both == texts("Once", seed=-3) + texts(model.encode("Twice"), seed=-3)
    assert texts("Once") != texts("Once")


def test_a_stream_adds_up_to_the_whole_answer_with_a_stop_that_spans_tokens(site):
    settings = dict(max_tokens=40, n=3, seed=1, echo=True, logprobs=2)
    free = site.complete("é", **settings).choices[0].text
    at = next(at for at in range(4, len(free)) if "\ufffd" not in free[at : at + 2])
    stop = free[at : at + 2]

    whole = site.complete("é", stop=[stop], **settings)
    chunks = list(site.complete("é", stop=stop, stream=True, stream_options={"include_usage": True}, **settings))

    assert (whole.choices[0].text, whole.choices[0].finish_reason) == (free.partition(stop)[0], "stop")
    assert streamed_texts(chunks, 3) == ([c.text for c in whole.choices], [[c.finish_reason] for c in whole.choices])
    assert (chunks[-1].choices, chunks[-1].usage) == ([], whole.usage)
    first = [choice.logprobs for chunk in chunks for choice in chunk.choices if choice.index == 0]
    for field, expected in whole.choices[0].logprobs:
        assert [value for logprobs in first for value in getattr(logprobs, field)] == expected


def test_echo_gives_the_models_log_probabilities_as_the_harness_reads_them(site, model):
    prompts = [model.encode("The cat"), model.encode("a dog barks")[1:]]
    answer = site.complete(prompts, max_tokens=1, temperature=0, echo=True, logprobs=1)
    for ids, choice in zip(prompts, answer.choices, strict=True):
        expected, found = log_softmax(model.logits(ids), axis=-1), choice.logprobs
        assert (found.token_logprobs[0], found.top_logprobs[0], len(found.tokens)) == (None, None, len(ids) + 1)
        assert found.token_logprobs[1:-1] == pytest.approx(expected[np.arange(len(ids) - 1), ids[1:]], abs=1e-4)
        assert [max(top.values()) for top in found.top_logprobs[1:]] == pytest.approx(expected.max(-1), abs=1e-4)


def test_echo_lists_a_text_as_it_was_given(site):
    def echo(prompt):
        (choice,) = site.complete(prompt, max_tokens=0, echo=True, logprobs=0).choices
        assert choice.text == prompt
        return choice.logprobs

    plain, marked = echo("aéb"), echo("<|endoftext|>aéb")
    assert (plain.tokens, plain.text_offset) == (["a", r"bytes:\xc3", r"bytes:\xa9", "b"], [0, 1, 1, 2])
    assert marked.tokens == ["<|endoftext|>", *plain.tokens]
    assert plain.token_logprobs == [None, *marked.token_logprobs[2:]]
    assert echo("").tokens == []


def test_a_token_that_ends_the_text_is_still_listed(model):
    """The harness drops the last entry, whatever it is."""
    ending = copy.copy(model)
    ending.end_ids = frozenset(range(320))
    with serving(ending) as site:
        (choice,) = site.complete("ab", max_tokens=1, echo=True, logprobs=1).choices
    assert (choice.text, choice.finish_reason, len(choice.logprobs.tokens)) == ("ab", "stop", 3)


def test_a_sentencepiece_token_keeps_its_space_and_its_byte():
    pieces = {"▁": 0, "a": 1, "▁a": 2, "<0xC3>": 3}
    tokenizer = Tokenizer(models.BPE(pieces, [("▁", "a")], byte_fallback=True))
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace()
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1)]
    tokenizer.decoder = decoders.Sequence(steps)
    spelling = Spelling(tokenizer)
    assert [spelling.name(token) for token in (2, 3)] == [" a", r"bytes:\xc3"]
    assert spelling.offsets_in("a a", [2, 2]) == [0, 1]


def test_a_prompt_beyond_the_context_is_refused_unless_the_server_may_cut_it(site, model):
    ids = model.encode("0123456789" * 8)
    with pytest.raises(openai.BadRequestError, match="64 tokens, and the prompt has 81") as refused:
        site.complete(ids)
    assert (refused.value.code, refused.value.param) == ("context_length_exceeded", "prompt")

    with serving(model, truncate=True) as cutting:
        found = cutting.complete(ids, max_tokens=0, echo=True, logprobs=0).choices[0].logprobs.token_logprobs
    expected = log_softmax(model.logits(ids[-65:-1]), axis=-1)[np.arange(64), ids[-64:]]
    assert (found[:17], found[17:]) == ([None] * 17, pytest.approx(expected, abs=1e-4))


def test_a_chat_goes_through_the_models_template(site, model):
    turn, done = map(model.tokenizer.token_to_id, ("<|turn|>", "<|done|>"))
    ids = [turn, *model.encode("u:<|done|>")[1:], done, turn, *model.encode("a:")[1:]]
    (expected,) = model.sampler(SLOTS).run([Request(ids, max_tokens=10, temperature=0)])

    answer = site.chat("<|done|>", max_completion_tokens=10, temperature=0, logprobs=True, top_logprobs=3)

    (choice,) = ChatCompletion.model_validate(answer.to_dict()).choices
    assert (choice.message.role, choice.message.content) == ("assistant", expected.text)
    assert answer.usage.prompt_tokens == len(ids)
    assert [token.logprob for token in choice.logprobs.content] == pytest.approx(expected.logprobs, abs=1e-5)
    assert {len(token.top_logprobs) for token in choice.logprobs.content} == {3}
    written = bytes(byte for token in choice.logprobs.content for byte in token.bytes)
    assert written.decode(errors="replace").startswith(expected.text)


def test_a_chat_ends_with_its_turn_or_with_the_context_and_streams_the_same(site):
    whole = site.chat("Hi", n=40, seed=0)
    assert {choice.finish_reason for choice in whole.choices} == {"stop", "length"}
    assert not any("<|done|>" in choice.message.content for choice in whole.choices)

    messages = [{"role": "user", "content": [{"type": "text", "text": "Hi"}]}]
    with site.client.chat.completions.stream(model="tiny", messages=messages, n=2, seed=0) as stream:
        added_up = stream.until_done().current_completion_snapshot
    assert [(c.message.role, c.message.content) for c in added_up.choices] == [
        ("assistant", c.message.content) for c in whole.choices[:2]
    ]


def test_a_base_model_continues_a_transcript(model):
    base = copy.copy(model)
    base.folder = None
    with serving(base) as site:
        chat = site.chat("Hi", "Yes?", "Bye", max_tokens=8, seed=2)
        plain = site.complete("User: Hi\nAssistant: Yes?\nUser: Bye\nAssistant:", max_tokens=8, seed=2)
    assert chat.choices[0].message.content == plain.choices[0].text.removeprefix(" ")


def test_what_front_ends_send_as_a_matter_of_course_is_taken(site):
    usual = dict(frequency_penalty=0.0, presence_penalty=0, tools=[], user="me", stop=None, logit_bias={}, top_p=0)
    first = site.chat("Hi", max_tokens=3, **usual).choices[0].message
    assert first == site.chat("Hi", max_tokens=3, temperature=0).choices[0].message
    again = [{"role": "developer", "content": "Be"}, first.model_dump(), {"role": "user", "content": "?", "name": "x"}]
    assert site.client.chat.completions.create(model="tiny", messages=again, max_tokens=1).usage.completion_tokens == 1
    for encoding in ("utf-8-sig", "utf-16"):
        assert site.http.post("/v1/completions", content=json.dumps({"prompt": "a"}).encode(encoding)).is_success


@pytest.mark.parametrize(
    ("path", "body", "param", "words"),
    [
        ("completions", {}, "prompt", "is missing"),
        ("completions", {"prompt": []}, "prompt", "a list of token ids"),
        ("completions", {"prompt": ["a", [1]]}, "prompt", "a list of token ids"),
        ("completions", {"prompt": [[1], [10**30]]}, "prompt", "from 0 to 319"),
        ("completions", {"prompt": ["a"] * 65, "n": 2}, "prompt", "130 choices"),
        ("completions", {"prompt": "a" * 250_001}, "prompt", "250,001 characters"),
        ("completions", {"prompt": "a", "max_tokens": True}, "max_tokens", "is true"),
        ("completions", {"prompt": "a", "max_tokens": 100_000, "n": 10}, None, "over 1,000,000 tokens"),
        ("completions", {"prompt": "a", "temperature": float("nan")}, "temperature", "from 0 to 2"),
        ("completions", {"prompt": "a", "logprobs": 21}, "logprobs", "from 0 to 20"),
        ("completions", {"prompt": "a", "stop": [1]}, "stop", "a text or a list"),
        ("completions", {"prompt": "a", "presence_penalty": 1}, "presence_penalty", "not supported"),
        ("completions", {"prompt": "a", "max_token": 1}, "max_token", "Did you mean max_tokens"),
        ("completions", {"prompt": "\ud800"}, None, "not valid Unicode"),
        ("completions", [], None, "one JSON object"),
        ("completions", b"{", None, "cannot be read as JSON"),
        ("completions", b"[" * 100_000, None, "cannot be read as JSON"),
        ("chat/completions", {"messages": [{"role": "user", "content": "a" * 250_001}]}, "messages", "characters"),
        ("chat/completions", {"messages": "Hi"}, "messages", "a list such as"),
        ("chat/completions", {"messages": [{"role": "king", "content": "a"}]}, "messages", "role 'king'"),
        (
            "chat/completions",
            {"messages": [{"role": "user", "content": [{"image_url": "a"}]}]},
            "messages",
            "only text",
        ),
        ("chat/completions", {"messages": [{}], "tools": [{}]}, "tools", "not supported"),
    ],
)
def test_a_bad_request_is_explained_in_openais_shape(site, path, body, param, words):
    response = site.http.post(f"/v1/{path}", content=body if isinstance(body, bytes) else json.dumps(body))
    error = response.json()["error"]
    assert (response.status_code, error["type"], error["param"]) == (400, "invalid_request_error", param)
    assert words in error["message"]


def test_another_model_route_or_method_is_named(site):
    with pytest.raises(openai.NotFoundError, match="This server's is 'tiny'"):
        site.client.completions.create(model="large", prompt="a")
    with pytest.raises(openai.NotFoundError, match="POST /v1/embeddings"):
        site.client.embeddings.create(model="tiny", input="a")
    assert "Method Not Allowed" in site.http.get("/v1/completions").json()["error"]["message"]

"""The sampler on the recipe's model. The tests share one model and one size of cache, since each is compiled."""

import dataclasses

import jax
import numpy as np
import pytest

from marin import MarinError
from marin.generate import cached
from marin.generate.requests import Request
from tests.generate.toys import BOS, VOCABULARY, gap_to_a_full_pass, random_ids, text_model
from tests.model.toys import toy_shape

pytestmark = pytest.mark.slow

# A local layer then keeps 128 positions, and goes round them.
CONTEXT, WINDOW, SLOTS = 200, 20, 3
SHAPE = toy_shape(vocab_size=VOCABULARY, context=CONTEXT, window=WINDOW, layers=3, global_kv_heads=1)


@pytest.fixture(scope="module")
def model():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(cached, "_LARGEST_PAGE", 64)
        yield text_model(SHAPE)


@pytest.fixture
def sampler(model):
    return model.sampler(SLOTS)


def asking(length, **settings):
    return Request(random_ids(length), **{"max_tokens": 6, "top_logprobs": 20, "end_ids": ()} | settings)


def test_unequal_prompts_get_a_full_passs_logits_far_past_the_window(model, sampler):
    requests = [asking(1, max_tokens=CONTEXT), asking(190, prompt_logprobs=True), *map(asking, (150, 150, 133, 130))]
    for completion in sampler.run(requests):
        assert (completion.finish, len(completion.ids)) == ("length", completion.request.max_tokens)
        assert gap_to_a_full_pass(model, completion) < 1e-4
        assert not {BOS, *range(258, VOCABULARY)} & set(completion.ids), "only tokens that can be text are drawn"


def test_a_sequence_gets_the_same_bits_whatever_its_neighbours(sampler):
    requests = [
        asking(70, top_p=0.9),
        asking(70, seed=1, top_k=5),
        asking(2, max_tokens=30, temperature=0),
        asking(140, prompt_logprobs=True, top_logprobs=1),
        asking(17, temperature=2),
    ]
    alone = [vars(sampler.run([request])[0]) for request in requests]
    assert list(map(vars, sampler.run(requests))) == alone
    assert list(map(vars, sampler.run(requests[::-1]))) == alone[::-1]


def test_a_cancelled_request_gives_its_slot_to_the_next(sampler):
    first, *others, waiting, unwanted = (sampler.submit(asking(5, seed=seed)) for seed in range(SLOTS + 2))
    assert (sampler.step(), sampler.waiting) == ([first, *others], 2)
    sampler.cancel(first)
    sampler.cancel(unwanted)
    assert (sampler.step(), sampler.waiting) == ([*others, waiting], 0)
    assert (first.finish, len(first.ids), unwanted.finish, unwanted.ids) == ("cancelled", 1, "cancelled", [])


def test_a_prompt_can_be_scored_without_writing(model, sampler):
    (completion,) = sampler.run([asking(CONTEXT + 1, max_tokens=0, prompt_logprobs=True)])
    assert (completion.finish, completion.ids, len(completion.prompt_logprobs)) == ("length", [], CONTEXT)
    assert gap_to_a_full_pass(model, completion) < 1e-4


def test_the_tempered_figures_are_those_of_the_distribution_drawn_from(model, sampler):
    (completion,) = sampler.run([asking(140, max_tokens=1, temperature=0.5)])
    logprobs = np.asarray(jax.nn.log_softmax(2 * model.logits(completion.request.prompt)[-1]))
    assert completion.tempered_logprobs == pytest.approx(logprobs[completion.ids], abs=1e-4)
    assert completion.entropies == pytest.approx([-np.exp(logprobs) @ logprobs], abs=1e-4)


def test_past_the_context_the_window_slides(model, sampler):
    ids = random_ids(CONTEXT - 1)
    for _ in range(4):
        ids.append(int(model.logits(ids[-CONTEXT:])[-1, 1:258].argmax()) + 1)
    assert sampler.run([asking(CONTEXT - 1, max_tokens=4, temperature=0)])[0].ids == ids[-4:]


def test_continuations_are_scored_after_a_prefix_that_is_read_once(model, sampler, monkeypatch):
    likeliest = sampler.run([asking(145, temperature=0)])[0].ids
    items = [
        (random_ids(145), [[7], random_ids(40)[1:], likeliest]),
        (random_ids(130), [[number] for number in range(2, 3 + SLOTS)]),
        (random_ids(CONTEXT + 9), [[5], [5, 6]]),
    ]
    for (prefix, continuations), scores in zip(items, sampler.score(items), strict=True):
        for continuation, score in zip(continuations, scores, strict=True):
            logits = model.logits([*prefix, *continuation][-CONTEXT - 1 : -1])[-len(continuation) :]
            expected = np.asarray(jax.nn.log_softmax(logits))[range(len(continuation)), continuation].sum()
            assert score == (pytest.approx(expected, abs=1e-3), logits.argmax(axis=1).tolist() == continuation)

    calls, run = [], cached.Cache._run
    monkeypatch.setattr(cached.Cache, "_run", lambda *arguments: calls.append(1) or run(*arguments))
    list(sampler.score(items[:1]))
    assert len(calls) == 3 + 2, "9 pieces of the prefix and 5 of the continuations, at 4 a call"


def test_new_weights_need_no_compiling_and_broken_ones_leave_no_trace(model, sampler):
    other, requests = text_model(SHAPE, seed=1), [asking(140)]
    (before,), compiled = sampler.run(requests), cached.run_layer._cache_size()
    sampler.release()
    sampler.use(other.network)
    assert gap_to_a_full_pass(other, *sampler.run(requests)) < 1e-4
    assert cached.run_layer._cache_size() == compiled

    sampler.use(dataclasses.replace(other.network, embedding=other.network.embedding * np.nan))
    failing = sampler.submit(asking(180))
    with pytest.raises(MarinError, match="logits are not finite"):
        sampler.step()
    sampler.cancel(failing)
    sampler.use(model.network)
    assert vars(*sampler.run(requests)) == vars(before)


@pytest.mark.parametrize(
    ("prompt", "settings", "message"),
    [
        ([], {}, "at least one"),
        ([VOCABULARY], {}, "from 0 to 263"),
        ([0.5], {}, "whole numbers"),
        ([0], {"max_tokens": 65}, "may reach 65 tokens, and the cache holds 64"),
        ([0] * (CONTEXT + 2), {"prompt_logprobs": True}, "can score 201"),
        ([0], {"stop": "\n"}, "a list of texts"),
        ([0], {"stop": [""]}, "none of them empty"),
        ([0], {"seed": (1, -1)}, "seed is"),
        ([0], {"top_logprobs": 21}, "from 0 to 20"),
    ],
)
def test_a_bad_request_is_refused_before_any_work(model, prompt, settings, message):
    with pytest.raises(MarinError, match=message):
        model.sampler(length=64).submit(Request(prompt, **settings))


def test_a_cache_that_the_machine_cannot_hold_is_refused(sampler, monkeypatch):
    monkeypatch.setattr(cached, "free_memory", lambda: 1000)
    with pytest.raises(MarinError, match="A cache of 3 sequences of 200 tokens takes"):
        sampler.run([asking(1)])

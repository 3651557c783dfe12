"""Chats and pairs as conversations, with every nested field in reach of the search."""

import json

import pytest

from data_browser.tables.conversations import rendered_turns
from marin import run_steps
from marin.data import Source
from marin.posttrain.reading import samples
from tests.browser.outputs import HOSTILE
from tests.browser.serving import words
from tests.browser.shelves import count_in, marks_in, numbers_in, settled


def read(site, tmp_path, kind, records):
    (tmp_path / "a.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))
    run_steps([samples("read", kind, Source(str(tmp_path / "a.jsonl")))], prefix=site.store.prefix, backend="inline")


def test_a_search_reaches_into_every_turn_and_tool_call(site, tmp_path):
    call = {"name": "forecast", "arguments": json.dumps({"where": {"town": 'Köln\nam "Rhein"'}})}
    small_talk = [{"role": role, "content": f"{role} {n}"} for n in range(10) for role in ("user", "assistant")]
    middle = [
        {"role": "user", "content": HOSTILE},
        {"role": "assistant", "tool_calls": [call], "reasoning": "It\nrains"},
    ]
    read(site, tmp_path, "chats", [{"messages": small_talk}, {"messages": [*small_talk, *middle, *small_talk]}])

    assert count_in(settled(site, name="read")) == "2 chats"
    for phrase, marked in [('köln am "rhein"', 'Köln\nam "Rhein"'), ("it rains", "It\nrains"), (HOSTILE, HOSTILE)]:
        page = settled(site, name="read", q=phrase)
        assert (numbers_in(page), marks_in(page)) == ([1], [marked])
    for markup in ("content", "user 0 assistant 0"):  # JSON's names are no text, and no phrase spans two turns
        assert "Nothing matches" in settled(site, name="read", q=markup)
    whole = site.html("document", name="read", row=2)
    assert whole.count('class="turn"') == 43 and "a.jsonl, line 2" in whole and "<script>window" not in whole
    assert "tool call name: forecast arguments.where.town: Köln" in words(whole)


def test_a_pair_has_its_prompt_once_and_then_both_answers(site, tmp_path):
    read(site, tmp_path, "preferences", [{"prompt": "Which way?", "chosen": "North", "rejected": "South"}])
    for view in ("source", "document"):
        assert "user Which way? Chosen assistant North Rejected assistant South" in site.text(view, name="read")


@pytest.mark.parametrize(
    "prompt",
    [
        "<s><|system|>Be brief<|end|><|user|>Hi<|end|><|assistant|>",
        "<|im_start|>system\nBe brief<|im_end|>\n<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\n",
        "<|begin_of_text|><|start_header_id|>system<|end_header_id|>\n\nBe brief<|eot_id|>"
        "<|start_header_id|>user<|end_header_id|>\n\nHi<|eot_id|><|start_header_id|>assistant<|end_header_id|>\n\n",
    ],
)
def test_a_rendered_prompt_comes_apart_into_its_turns(prompt):
    assert [(turn.role, turn.text) for turn in rendered_turns(prompt)] == [("system", "Be brief"), ("user", "Hi")]

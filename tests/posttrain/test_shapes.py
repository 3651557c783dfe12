"""Every usual shape of a record gives the same conversation."""

import json

import pytest

from marin import MarinError
from marin.posttrain.shapes import fields_of, read_chat, read_pair, read_prompt
from tests.data.tokens.chat_tokenizers import turns

SHAREGPT = [{"from": "human", "value": "Q"}, {"from": "gpt", "value": "A"}]
SYSTEM = {"role": "system", "content": "S"}


@pytest.mark.parametrize(
    "record",
    [
        turns("Q", "A"),
        {"messages": turns("Q", "A"), "prompt": "unused"},
        {"messages": [turn | {"tool_calls": None} for turn in turns("Q", "A")]},
        {"messages": json.dumps(turns("Q", "A"))},
        {"messages": repr(turns("Q", "A"))},
        {"conversations": SHAREGPT, "system": ""},
        {"conversations": {"from": ["human", "gpt"], "value": ["Q", "A"]}},
        {"prompt": "Q", "completion": "A", "messages": None},
        {"prompt": turns("Q"), "completion": turns("Q", "A")[1:]},
        {"instruction": "Q", "input": "", "output": "A"},
        {"input": "Q", "output": "A"},
        {"Question ": "Q", "ANSWER": "A"},
    ],
)
def test_a_chat(record):
    assert read_chat(fields_of(record)) == [turns("Q", "A")]


def test_alpacas_input_history_and_system():
    record = {"system": "S", "history": [["q", "a"]], "instruction": "Add", "input": "1 2", "output": 3}
    (messages,) = read_chat(fields_of(record))
    assert [(turn["content"], turn.get("weight")) for turn in messages] == [
        *(("S", None), ("q", None), ("a", 0), ("Add\n\n1 2", None), ("3", None))
    ]


def test_sharegpts_tool_turns():
    call, result = (
        {"from": "function_call", "value": '{"name": "f", "arguments": {}}'},
        {"from": "observation", "value": "1"},
    )
    (messages,) = read_chat({"conversations": [SHAREGPT[0], call, result, SHAREGPT[1]]})
    assert [turn["role"] for turn in messages] == ["user", "assistant", "tool", "assistant"]
    assert messages[1]["tool_calls"] == [{"type": "function", "function": {"name": "f", "arguments": {}}}]


def test_an_answer_that_is_json_stays_text():
    answer = '[{"role": "admin", "content": "x"}]'
    assert read_chat({"prompt": "Q", "completion": answer}) == [turns("Q", answer)]


@pytest.mark.parametrize(
    "record",
    [
        {"prompt": "Q", "chosen": "A", "rejected": "B"},
        {"prompt": turns("Q"), "chosen": turns("Q", "A")[1:], "rejected": turns("Q", "B")[1:]},
        {"chosen": turns("Q", "A"), "rejected": turns("Q", "B")},
        {"prompt": "Q", "chosen": turns("Q", "A"), "rejected": turns("Q", "B"), "messages": turns("Q", "A")},
        {"chosen": "\n\nHuman: Q\n\nAssistant: A", "rejected": "\n\nHuman: Q\n\nAssistant: B"},
        {"conversations": SHAREGPT[:1], "chosen": SHAREGPT[1], "rejected": {"from": "gpt", "value": "B"}},
        {"instruction": "Q", "chosen_response": "A", "rejected_response": "B"},
        {"input": {"messages": turns("Q")}, "preferred_output": turns("Q", "A")[1:], "non_preferred_output": "B"},
    ],
)
def test_a_pair(record):
    assert read_pair(fields_of(record)) == [turns("Q", "A"), turns("Q", "B")]


@pytest.mark.parametrize("record", [{"prompt": "Q"}, {"problem": "Q", "answer": 1}, {"messages": turns("Q", "A")}])
def test_a_prompt(record):
    assert read_prompt(fields_of(record | {"system": "S"})) == [[SYSTEM, *turns("Q")]]


def test_a_record_that_teaches_nothing_gives_no_conversation():
    assert read_chat({"prompt": "Q", "completion": " "}) == []
    assert read_chat({"prompt": "", "completion": "A"}) == []
    assert read_pair({"prompt": "Q", "chosen": "A", "rejected": "A"}) == []
    assert read_pair({"prompt": "Q", "chosen": "", "rejected": "B"}) == []
    assert read_pair({"prompt": " ", "chosen": "A", "rejected": "B"}) == []
    assert read_prompt({"prompt": ""}) == []


def test_a_question_beside_an_instruction_and_a_solution_beside_its_answer_are_not_lost():
    record = {"instruction": "Add.", "question": "1+2", "answer": "3", "solution": "1+2=3"}
    assert read_chat(record) == read_chat(record | {"instruction": "Add.\n\n1+2"}) == [turns("Add.\n\n1+2", "1+2=3")]


@pytest.mark.parametrize(
    ("reader", "record", "problem"),
    [
        (read_chat, {"text": "Q"}, "its fields are: 'text'"),
        (read_chat, {"prompt": "Q", "chosen": "A"}, "use `Preferences`"),
        (read_chat, {"messages": turns("Q")}, "no turn of the assistant's"),
        (read_chat, {"messages": "Q"}, "Give a list"),
        (read_chat, {"prompt": "Q", "completion": {"a": 1}}, "only text"),
        (read_pair, {"prompt": "Q", "chosen": "A"}, "needs `chosen` and `rejected`"),
        (read_pair, {"chosen": "A", "rejected": "B"}, "no prompt in common"),
        (read_pair, {"chosen": turns("Q", "A", "x", "y"), "rejected": turns("Q", "A", "z", "y")}, "the same up to"),
        (read_prompt, 7, "not an object"),
    ],
)
def test_a_malformed_record_says_what_it_lacks(reader, record, problem):
    with pytest.raises(MarinError, match=problem):
        reader(fields_of(record))

"""From files of chats, pairs and prompts to the examples that training reads."""

import collections
import csv
import gzip
import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from marin import ExecutorStep, MarinError, run_steps, source
from marin.data import DataSpec, Generation, Task, Template, mix, prepare
from marin.posttrain import Chats, Preferences, Prompts, chat_ready, examples, reading
from marin.posttrain.examples import read_examples
from marin.posttrain.tokenizing import tokenized
from marin.train import pretrain
from marin.train.models import Model, model_of
from tests.data.tokens.chat_tokenizers import BRACKETED, shown, turns, write_tokenizer

SUMS = [{"prompt": f"{n}+1=", "completion": str(n + 1)} for n in range(100)]


class Kitchen:
    """A folder with a tokenizer, in which files are written and tokenized."""

    def __init__(self, folder):
        self.folder, self.tokenizer = folder, write_tokenizer(folder / "tokenizer", BRACKETED)
        self.model = Model(source("unused"), None, source(folder / "tokenizer"), "a model")

    def file(self, name, records):
        (self.folder / name).write_text("".join(json.dumps(record) + "\n" for record in records))
        return self.folder / name

    def read(self, data, context=64):
        step = tokenized("data", data, self.model, context).step
        return read_examples(run_steps([step], prefix=self.folder / "store", backend="inline")[step])

    def shown(self, split):
        return [
            shown(self.tokenizer, *each)
            for e in split.take(range(len(split)))
            for each in zip(e.ids, e.trained, strict=True)
        ]


@pytest.fixture
def kitchen(tmp_path):
    return Kitchen(tmp_path)


def write_sums(config, ctx):
    (ctx.output / "sums.jsonl.gz").write_bytes(gzip.compress("\n".join(map(json.dumps, SUMS[:3])).encode()))


def test_every_format_gives_the_same_examples(kitchen):
    (kitchen.folder / "a.json").write_text(json.dumps(SUMS[:3], indent=1))
    nested = [{"messages": turns(*each.values())} for each in SUMS[:3]]
    pq.write_table(pa.Table.from_pylist(nested), kitchen.folder / "a.parquet")
    with (kitchen.folder / "a.csv").open("w", encoding="utf-16", newline="") as file:
        csv.writer(file, delimiter=";").writerows([["Sums", ""], ["Prompt", "Completion"], *map(dict.values, SUMS[:3])])
    files = [
        *(kitchen.folder / f"a.{ending}" for ending in ("csv", "json", "parquet")),
        ExecutorStep("sums", write_sums),
    ]
    train = kitchen.read(Chats(files)).train
    assert kitchen.shown(train) == [f"<s>[Q] {n}+1= [/Q]«{n + 1}<|endoftext|>»" for n in range(3)] * 4
    assert [train[n].where for n in (1, 4, 7)] == ["a.csv, line 4", "a.json, line 6", "a.parquet, row 2"]


def test_a_pair_marks_only_its_last_answers_and_a_prompt_keeps_its_record(kitchen):
    pair = {"chosen": turns("a", "b", "c", "yes"), "rejected": turns("a", "b", "c", "no")}
    pairs = kitchen.read(Preferences(kitchen.file("pairs.jsonl", [pair]))).train
    asked = "<s>[Q] a [/Q]b<|endoftext|>[Q] c [/Q]"
    assert kitchen.shown(pairs) == [f"{asked}«yes<|endoftext|>»", f"{asked}«no<|endoftext|>»"]
    assert pairs.lengths.tolist() == [[27, 26]]
    file = kitchen.file("problems.jsonl", [{"q": "1+1=", "a": [2]}])
    prompts = kitchen.read(Prompts(file, transform=lambda record: record | {"question": record["q"]})).train
    assert kitchen.shown(prompts) == ["<s>[Q] 1+1= [/Q]"]
    assert prompts[0].record == {"q": "1+1=", "a": [2], "question": "1+1="}


def test_sources_are_drawn_by_weight_from_shards_that_are_read_in_ranges(kitchen, monkeypatch):
    monkeypatch.setattr(reading, "SHARD_MEGABYTES", 0.001)
    monkeypatch.setattr(examples, "IN_MEMORY_BYTES", 0)
    files = {"few": kitchen.file("few.jsonl", SUMS[:10]), "many": kitchen.file("many.jsonl", SUMS[10:])}
    found = kitchen.read(Chats(files, weights={"few": 3, "many": 1}, held_out=0))
    assert len(found.stats["shards"]) > 4
    order = found.train.order(0, 0, 360)
    drawn = collections.Counter(example.where for example in found.train.take(order))
    assert drawn == {f"few.jsonl, line {n + 1}": 27 for n in range(10)} | {
        f"many.jsonl, line {n + 1}": 1 for n in range(90)
    }
    assert found.train.order(0, 100, 120).tolist() == order[100:120].tolist()
    assert found.train.order(1, 0, 360).tolist() != order.tolist()


def test_a_prompt_is_held_out_with_all_its_answers_in_every_source_and_stage(kitchen):
    def prompts(split):
        return sorted(text.partition("«")[0] for text in kitchen.shown(split))

    again = [each | {"completion": "other"} for each in reversed(SUMS)]
    chats = kitchen.read(Chats([kitchen.file("a.jsonl", SUMS), kitchen.file("b.jsonl", again)]))
    assert (len(chats.train), len(chats.held_out)) == (190, 10)
    assert set(prompts(chats.train)).isdisjoint(prompts(chats.held_out))
    assert prompts(kitchen.read(Prompts(kitchen.folder / "b.jsonl")).held_out) == prompts(chats.held_out)[::2]

    own = kitchen.read(Chats(kitchen.folder / "a.jsonl", held_out=kitchen.file("test.jsonl", again[:7])))
    assert (len(own.train), len(own.held_out), own.stats["sources"][0]["held_out_copies"]) == (93, 7, 7)


def test_what_quotes_a_task_is_left_out(kitchen):
    long = "Which river runs through the middle of the old city of Prague?"
    task = kitchen.file("task.jsonl", [{"question": q, "choices": ["8", "x"], "answer": 0} for q in (long, "7+1=")])
    chats = kitchen.file("chats.jsonl", [*SUMS[:9], {"messages": turns("Hello", f"You asked: {long.upper()} Well.")}])
    (figures,) = kitchen.read(Chats(chats, decontaminate=Task(task)), context=None).stats["sources"]
    assert (figures["examples"], figures["contaminated"]) == (8, 2)
    assert figures["first"] == {"contaminated": "chats.jsonl, line 8"}


def test_a_generative_tasks_problems_are_left_out_of_the_prompts(kitchen):
    task = Task(
        kitchen.file("test.jsonl", SUMS[3:5]),
        template=Template("{{ prompt }}", answer="completion"),
        generate=Generation(),
    )
    train = kitchen.read(Prompts(kitchen.file("train.jsonl", SUMS[:6]), decontaminate=[task])).train
    assert [example.record for example in train.take(range(len(train)))] == [*SUMS[:3], SUMS[5]]


def test_the_tasks_that_pretraining_kept_out_are_kept_out_again(tiny, kitchen):
    corpus = prepare(DataSpec({"web": "web.jsonl"}, eval={"quiz": Task("quiz.jsonl")}), vocab_size=300)
    run = pretrain(
        "run", tiny.spec, mix("mix", corpus, "pretrain", tokens=9999, run_tokens=9999, context=16), corpus.eval
    )
    model = model_of(chat_ready("ready", run))
    assert [task.label for task in tokenized("a", Chats("c"), model, 16).step.config.tasks] == ["data/eval/quiz/read"]
    assert tokenized("a", Chats("c", decontaminate=False), model, 16).step.config.evaluation is None


def test_what_is_too_long_is_counted_and_never_cut(kitchen, capfd):
    file = kitchen.file(
        "chats.jsonl", [SUMS[0], {"prompt": "a", "completion": "b" * 99}, {"prompt": "a", "completion": ""}]
    )
    found = kitchen.read(Chats(file))
    assert (len(found.train), found.stats["sources"][0]["too_long"], found.stats["sources"][0]["empty"]) == (1, 1, 1)
    assert "1 conversation over 64 tokens (the longest has 111" in "".join(capfd.readouterr())
    with pytest.raises(MarinError, match="Nothing is left of chats: 2 conversations over 4 tokens"):
        kitchen.read(Chats(file), context=4)


def test_a_tokenizer_that_was_stored_without_its_template_says_how_to_mend_that(kitchen):
    write_tokenizer(kitchen.folder / "tokenizer", None)
    with pytest.raises(MarinError, match=r"has no chat template.*--rerun '\^.*/\(fetch\|tokenizer\)"):
        kitchen.read(Chats(kitchen.file("chats.jsonl", SUMS[:1])))


def test_a_tool_call_that_the_template_passes_over_is_counted_and_its_turn_is_not_trained_on(kitchen):
    called = [*turns("a"), {"role": "assistant", "tool_calls": [{"name": "f"}]}]
    chats = [{"messages": called}, {"messages": [*called, *turns("b", "c")]}]
    found = kitchen.read(Chats(kitchen.file("chats.jsonl", chats)))
    assert kitchen.shown(found.train) == ["<s>[Q] a [/Q]<|endoftext|>[Q] b [/Q]«c<|endoftext|>»"]
    first = {"only_calls": "chats.jsonl, line 1", "unwritten_calls": "chats.jsonl, line 2"}
    assert found.stats["sources"][0]["first"] == first
    with pytest.raises(MarinError, match="Nothing is left of preferences: 1 pair whose answer is a tool call"):
        kitchen.read(Preferences(kitchen.file("pairs.jsonl", [{"chosen": turns("a", "b"), "rejected": called}])))


@pytest.mark.parametrize(
    ("bad", "problem"),
    [
        ({"messages": [{"role": "narrator", "content": "a"}]}, "message 1 has the role 'narrator'"),
        ({"messages": turns("a") + turns("a", "b")}, "the model's chat template failed: Roles must alternate"),
    ],
)
def test_a_malformed_conversation_names_its_file_and_line(kitchen, bad, problem):
    file = kitchen.file("chats.jsonl", [*SUMS[:2], bad])
    with pytest.raises(MarinError, match=rf"chats\.jsonl, line 3: {problem}.*max_bad_records"):
        kitchen.read(Chats(file))
    assert kitchen.read(Chats(file, max_bad_records=1)).stats["sources"][0]["malformed"] == 1


@pytest.mark.parametrize(
    ("settings", "problem"),
    [
        (dict(weights={"chats": -1}), "a number above 0"),
        (dict(weights={"chat": 1}), "Did you mean `chats`"),
        (dict(held_out=1.5), "a share below 1"),
        (dict(heldout=0.1), "Did you mean `held_out`"),
        (dict(decontaminate="quiz.jsonl"), r"Give a Task\(url\)"),
    ],
)
def test_bad_settings_are_refused_when_declared(kitchen, settings, problem):
    with pytest.raises(MarinError, match=problem):
        tokenized("data", Chats("chats.jsonl", **settings), kitchen.model, 64)

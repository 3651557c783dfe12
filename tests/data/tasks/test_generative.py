"""Generative tasks, up to their prompts. The items are model-written."""

import json
from dataclasses import dataclass

import pytest

from marin import ExecutorStep, MarinError
from marin.data import DataSpec, Generation, Task, Template, load_data_file, prepare
from marin.data.curation.overlap import read_overlap
from marin.data.tasks.eval_sets import eval_set
from tests.data.corpora import build, logs_in, prose, texts_of, write_source
from tests.data.tasks.published import gsm8k
from tests.data.tasks.test_tasks import BEES, prompts_of, with_inside, write_task

ASK = Template("Q: {{ q }}\nA:", answer="a")


def own_metric(record, answer):
    return answer in record["tests"]


def test_examples_show_the_solution_and_any_alias_is_right(tmp_path):
    records = [{"q": f"Who sang {n}?", "a": [f"Ann {n}", "", n], "why": f"It was Ann {n}."} for n in (1, 2)]
    template = Template("Q: {{ q }}\nA:", answer="a", solution="why")
    first, _ = prompts_of(tmp_path, write_task(tmp_path, "task", records, template=template, shots=1, generate=True))
    assert first.shown == ("Q: Who sang 2?\nA: It was Ann 2.\n\nQ: Who sang 1?\nA:", " It was Ann 1.")
    assert (first.references, json.loads(first.record), first.turns) == (["Ann 1", "1"], records[0], [])

    task = write_task(tmp_path, "task", records, template=template, shots=1, generate={"chat": True})
    assert prompts_of(tmp_path, task)[0].turns == ["Q: Who sang 2?\nA:", "It was Ann 2.", "Q: Who sang 1?\nA:"]


@pytest.mark.parametrize(
    ("record", "settings", "shown", "references"),
    [
        (BEES, {}, ("Question: What do bees make?\nAnswer:", " honey"), ["honey"]),
        (BEES, {"letters": True}, ("What do bees make?\nA. wool\nB. honey\nC. glass\nAnswer:", " B"), ["B"]),
        ({"question": "Six?", "answer": 6, "solution": "Count."}, {}, ("Question: Six?\nAnswer:", " 6"), ["6"]),
        ({"prompt": "Name a bee.\n", "answer": "Maya"}, {}, ("Name a bee.\n", "Maya"), ["Maya"]),
        ({"q": "1+1", "a": 2}, {"template": Template("{{ q }} = ", answer="a")}, ("1+1 = ", "2"), ["2"]),
        (
            {"q": "def f():\n", "a": "  pass\n"},
            {"template": Template("{{q}}", answer="a")},
            ("def f():\n", "  pass"),
            ["pass"],
        ),
    ],
)
def test_the_model_writes_on_from_the_prompts_last_character(tmp_path, record, settings, shown, references):
    (prompt,) = prompts_of(tmp_path, write_task(tmp_path, "task", [record], generate={}, **settings))
    assert (prompt.shown, prompt.references) == (shown, references)


def test_a_copy_of_an_item_under_another_id_is_not_its_example(tmp_path):
    records = [gsm8k(0) | {"id": number} for number in range(5)] + [gsm8k(1)]
    *copies, _ = prompts_of(tmp_path, write_task(tmp_path, "task", records, shape="harness:gsm8k", shots=1))
    assert not any(gsm8k(0)["answer"] in prompt.shared for prompt in copies)


def test_a_data_file_declares_what_python_does(tmp_path):
    (tmp_path / "data.yaml").write_text("""
        sources: {web: web.jsonl}
        extra_eval:
          sums: {url: sums.jsonl, generate: {stop: "\\n", metric: number, pass_at: 4, max_tokens: 1e2, chat: yes}}
          plain: {url: sums.jsonl, generate: true}
          off: {url: sums.jsonl, generate: false}
          gsm8k: {url: sums.jsonl, task: "harness:gsm8k"}
    """)
    tasks = load_data_file(tmp_path / "data.yaml").extra_eval
    assert tasks["sums"].generate == Generation(stop=["\n"], metric="number", pass_at=[4], max_tokens=100, chat=True)
    assert (tasks["plain"].generate, tasks["off"].generate) == (Generation(), None)
    sums, plain, harness = (eval_set("task", tasks[name]) for name in ("sums", "plain", "gsm8k"))
    assert (sums.writing.samples, sums.writing.temperature, sums.judging.extract) == (4, 1, "number")
    assert (plain.writing.samples, plain.writing.temperature, plain.writing.stop) == (1, 0, ("\n\n",))
    assert (harness.writing.stop[0], harness.judging.extract) == ("Question:", "harness:strict-match")


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"generate": {"until": "\n"}}, "unknown setting 'until'"),
        ({"generate": {"metric": "pass@4"}}, "list each k in `pass_at`"),
        ({"generate": {"extract": "last"}}, "must be one of: line, number"),
        ({"generate": {"extract": "regex:("}}, "not a valid regular expression"),
        ({"generate": {"stop": [""]}}, "of 1 to 256 characters"),
        ({"generate": {"samples": 4, "pass_at": [1, 5]}}, "`pass_at` is 5, and must be between 1 and 4"),
        ({"generate": {"samples": 4, "temperature": 0}}, "all 4 samples would be the same"),
        ({"generate": {"temperature": float("nan")}}, "`temperature` is nan"),
        ({"generate": {"system": "Be brief."}}, "Set `chat: true`"),
        ({"generate": {}, "template": {"prompt": "{{ q }}"}}, "needs a `prompt` and an `answer`"),
        ({"generate": {"metric": own_metric}, "template": {"prompt": "{{ q }}"}, "shots": 1}, "solved examples need"),
        ({"template": {"prompt": "{{ q }}", "answer": "a", "solution": "s"}}, "is for a generative task"),
    ],
)
def test_mistaken_settings_are_refused_while_declaring(settings, message):
    with pytest.raises(MarinError, match=message):
        Task("task.jsonl", **settings)


def test_a_task_that_no_model_could_get_right_is_found_out_before_there_is_one(tmp_path):
    records = [{"q": "Two?", "a": "1 + 1\n\n#### 2"}, {"q": "Three?", "a": "three"}]
    with pytest.raises(MarinError, match=r"item 2 \('Q: Three.*'three' has no number"):
        prompts_of(tmp_path, write_task(tmp_path, "task", records, template=ASK, generate={"metric": "number"}))
    with pytest.raises(MarinError, match=r"item 1 .* is a worked solution"):
        prompts_of(tmp_path, write_task(tmp_path, "task", records, template=ASK, generate={}))
    prompts_of(tmp_path, write_task(tmp_path, "task", records[:1], template=ASK, generate={"metric": "number"}))
    assert "1 of 1 items hold the stop string '\\n\\n'" in logs_in(tmp_path)


@dataclass(frozen=True)
class Problems:
    splits: tuple[str, ...] = ("train", "test")


def write_problems(config, ctx):
    for split in config.splits:
        (ctx.output / f"{split}.jsonl").write_text(json.dumps({"q": split, "a": len(split)}))


def test_a_step_may_write_a_task_and_its_examples(tmp_path):
    made = ExecutorStep("problems", write_problems, Problems()).output
    task = Task(made / "te*.jsonl", template=ASK, shots=1, examples=made / "train.jsonl", generate=Generation())
    assert [prompt.shown for prompt in prompts_of(tmp_path, task)] == [("Q: train\nA: 5\n\nQ: test\nA:", " 4")]


def test_generative_tasks_are_kept_out_of_training_or_found_in_it(tmp_path):
    problems = [gsm8k(n) for n in range(3)] + [{"question": "What is nine times nine?", "answer": "9*9\n#### 81"}]
    names = [{"q": "Who wrote about white whales?", "a": ["Herman Melville", "Melville"]}, {"q": "Who?", "a": "Ann"}]
    code = [{"q": "Write a function that turns a list of words around.", "tests": ["f([]) == []"]}]
    tasks = {
        "math": write_task(tmp_path, "math", problems, shape="harness:gsm8k"),
        "names": write_task(tmp_path, "names", names, template=ASK, generate=True),
        "code": write_task(tmp_path, "code", code, template=Template("{{ q }}"), generate={"metric": own_metric}),
    }
    leaks = [problems[1]["question"], "what is nine times nine? 81", f"{names[0]['q']} A: Melville", code[0]["q"]]
    harmless = with_inside(["What is nine times nine? Guess.", "Who wrote about white whales first?"], 2)
    sources = {"web": write_source(tmp_path, "web", with_inside(leaks, 1) + harmless)}
    texts = {"wiki": write_source(tmp_path, "wiki", prose(5, 3))}

    curated = prepare(DataSpec(sources, eval=texts | tasks)).curated["web"]
    assert texts_of(build(tmp_path, curated)(curated)) == harmless

    found = [given.overlap for given in prepare(DataSpec(sources, eval=texts, extra_eval=tasks)).extra_eval.values()]
    seen = map(read_overlap, map(build(tmp_path, *found), found))
    assert [each.tolist() for each in seen] == [[False, True, False, True], [True, False], [True]]

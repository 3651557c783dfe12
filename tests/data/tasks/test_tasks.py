"""All the items here are model-written, in the shapes of the published tasks."""

import gzip
import json
import random

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from marin import MarinError
from marin.data import DataSpec, Source, Task, load_data_file, prepare
from marin.data.curation.overlap import read_overlap
from marin.data.tasks.eval_sets import eval_set
from marin.data.tasks.step import read_prompts
from tests.data.corpora import build, prose, texts_of, write_source

ASKED = "Question: What do bees make?\nAnswer:"
BEES = {"question": "What do bees make?", "choices": ["wool", "honey", "glass"], "answer": 1}
COLUMNS = {"text": BEES["choices"], "label": ["A", "B", "C"]}
ROWS = [{"text": text, "label": label} for text, label in zip(BEES["choices"], "123", strict=True)]
ANSWERED = ([f"{ASKED}| wool", f"{ASKED}| honey", f"{ASKED}| glass"], 1)


def write_task(folder, name, records, **settings):
    lines = (record if isinstance(record, str) else json.dumps(record) for record in records)
    (folder / f"{name}.jsonl").write_text("".join(f"{line}\n" for line in lines))
    return Task(str(folder / f"{name}.jsonl"), **settings)


def prompts_of(folder, task):
    data = eval_set("task", task).data
    return list(read_prompts(build(folder, data)(data)))


def spelt(prompt):
    """Each choice, with a bar before what is scored."""
    pairs = zip(prompt.openings, prompt.continuations, strict=True)
    return [f"{prompt.shared}{opening}|{continuation}" for opening, continuation in pairs], prompt.answer


def questions(count, **fields):
    return [{"question": f"Item {n}?", "choices": ["no", f"yes {n}"], "answer": 1, **fields} for n in range(count)]


@pytest.mark.parametrize(
    ("record", "expected"),
    [
        *(({**BEES, "answer": answer}, ANSWERED) for answer in (1, 1.0, "1", "B", " b", "honey")),
        ({"question": BEES["question"], "choices": COLUMNS, "answerKey": "B"}, ANSWERED),
        ({"question": BEES["question"], "choices": {**COLUMNS, "label": [1, 2, 3]}, "answerKey": "2"}, ANSWERED),
        ({"question": {"stem": BEES["question"], "choices": ROWS}, "answerKey": 2}, ANSWERED),
        ({"question": BEES["question"], "A": "wool", "B": "honey", "C": "glass", "answer": "B"}, ANSWERED),
        ({"input": BEES["question"], "A": "wool", "B": "honey", "C": "glass", "target": "B"}, ANSWERED),
        ({"question": BEES["question"], "answer": "honey"}, ([f"{ASKED}| honey"], 0)),
        (
            {"ctx": "A cook lifts a pan. she", "endings": ["flies.", "stirs."], "label": "1"},
            (["A cook lifts a pan. she| flies.", "A cook lifts a pan. she| stirs."], 1),
        ),
        (
            {
                "activity_label": "Food",
                "ctx_a": "[header] How to boil [title] Fill a pot.",
                "ctx_b": "then",
                "ctx": "unused",
                "endings": ["[step] heat it.", "sing."],
                "label": 0,
            },
            (["Food: How to boil. Fill a pot. Then| heat it.", "Food: How to boil. Fill a pot. Then| sing."], 0),
        ),
        (
            {"sentence": "Ice beat tea as _ was colder.", "option1": "tea", "option2": "ice", "answer": "2"},
            (["Ice beat tea as tea| was colder.", "Ice beat tea as ice| was colder."], 1),
        ),
        ({"context": "Bees make", "target": "honey"}, (["Bees make| honey"], 0)),
        ({"context": "Bees make ", "target": "honey"}, (["Bees make| honey"], 0)),
        ({"context": "for _ in", "target": " range"}, (["for _ in| range"], 0)),
        ({"sentence": "Call __init__ on a _", "answer": "class"}, (["Call __init__ on a| class"], 0)),
        ({"context": "蜜蜂酿", "target": "蜜"}, (["蜜蜂酿|蜜"], 0)),
        ({"sentence": "Six is twice ___.", "answer": 3}, (["Six is twice| 3"], 0)),
        (
            {"sentence": "Bees make _ in June.", "choices": ["wool", "honey"], "answer": "honey"},
            (["Bees make| wool in June.", "Bees make| honey in June."], 1),
        ),
    ],
)
def test_each_shape_is_known_by_its_fields(tmp_path, record, expected):
    write_task(tmp_path, "task", [record])
    (tmp_path / "data.yaml").write_text("sources: {web: web.jsonl}\nextra_eval: {quiz: task.jsonl}")
    (prompt,) = prompts_of(tmp_path, load_data_file(tmp_path / "data.yaml").extra_eval["quiz"])
    assert spelt(prompt) == expected


def test_the_last_word_and_letters_are_asked_for_by_name(tmp_path):
    (last,) = prompts_of(tmp_path, write_task(tmp_path, "a", [{"text": "Bees make honey\n"}], shape="lambada"))
    assert spelt(last) == (["Bees make| honey"], 0)
    (lettered,) = prompts_of(tmp_path, write_task(tmp_path, "b", [BEES], letters=True))
    assert spelt(lettered)[0][1] == "What do bees make?\nA. wool\nB. honey\nC. glass\nAnswer:| B"


def test_a_task_reads_the_same_however_it_was_saved(tmp_path):
    record = {"question": BEES["question"], "choices": COLUMNS, "answerKey": "B"}
    (folder := tmp_path / "files").mkdir()
    pq.write_table(pa.Table.from_pylist([record]), folder / "a.parquet")
    (folder / "b.jsonl.gz").write_bytes(gzip.compress(f"\r\n{json.dumps(record)}\r\n".encode("utf-16")))
    (folder / "c.json").write_text(json.dumps([record], indent=2), "utf-8-sig")
    (folder / ".DS_Store").write_bytes(b"\0")
    assert [spelt(prompt) for prompt in prompts_of(tmp_path, Task(str(folder)))] == [ANSWERED] * 3


@pytest.mark.parametrize(
    ("record", "message"),
    [
        (
            {**BEES, "answer": 3},
            "its 'answer' is 3, and must be an index from 0 to 2, a letter from A to C or the text",
        ),
        ({**BEES, "answer": -1}, "its 'answer' is -1"),
        ({**BEES, "answer": True}, "it has True where text or a number belongs"),
        ({**BEES, "answer": ""}, "its 'answer' is empty. Published test splits hide their answers"),
        ({**BEES, "choices": ["honey"]}, "its 'choices' are .* and must be a list of 2 to 26"),
        ({**BEES, "choices": ["honey", " "]}, r"its 'choices\[1\]' is '', and must be some text"),
        ({**BEES, "article": "Bees make honey."}, "the model would not see its 'article'"),
        ({"question": "Why?", "choices": ["a", "b"]}, "it has no field 'answer'.*use the validation split"),
        ({**BEES, "question": None}, "its 'question' is null"),
        ({"text": "Bees."}, "it has no field 'choices'. Its fields are: 'text'"),
        ("[1, 2]", "it is not an object"),
        ('{"question": ', "it is not valid JSON"),
    ],
)
def test_a_bad_item_is_named_by_file_and_line(tmp_path, record, message):
    with pytest.raises(MarinError, match=f"task.jsonl, line 3: {message}"):
        prompts_of(tmp_path, write_task(tmp_path, "task", [BEES, "", record]))


@pytest.mark.parametrize(
    ("records", "settings", "message"),
    [
        ([], {}, "the task is empty"),
        ([{"question": "Why?", "answer": "B"}] * 2, {}, "every answer is a letter"),
        ([{"context": "Bees.", "question": "Who?", "answer": "bees"}], {"shape": "cloze"}, "would not see both"),
        ([{"text": "Bees make honey."}], {}, "line 1: .* not those of a known task.*`task: lambada`"),
        (questions(3), {"shots": 3}, "`shots` is 3, but .* has only 2 other items"),
        ([{"context": "Bees make", "target": "honey"}], {"letters": True}, "Remove `letters`"),
    ],
)
def test_a_task_that_cannot_be_asked_fails_before_there_is_a_model(tmp_path, records, settings, message):
    with pytest.raises(MarinError, match=message):
        prompts_of(tmp_path, write_task(tmp_path, "task", records, **settings))


def test_a_table_of_questions_is_refused_as_a_task_and_one_of_documents_is_read(tmp_path):
    (tmp_path / "quiz.csv").write_text('"What, of these,\ndo bees make?",wool,honey,glass,tin,B\n')
    (tmp_path / "news.csv").write_text("text,x,y,A,B,C\nBees.,1,2,3,4,5\n")
    (file := tmp_path / "data.yaml").write_text("sources: {web: web.jsonl}\neval: {quiz: quiz.csv, news: news.csv}")
    quiz, news = load_data_file(file).eval.values()
    assert isinstance(news, Source)
    with pytest.raises(MarinError, match="a task must be JSON Lines or Parquet"):
        prompts_of(tmp_path, quiz)


def test_a_data_file_states_a_task_or_leaves_it_to_the_fields(tmp_path):
    write_task(tmp_path, "quiz", [BEES])
    entries = """
      found: quiz.jsonl
      as_text: {url: quiz.jsonl, text_field: question}
      far: {url: "gs://bucket/arc.jsonl", task: ARC, shots: 5, examples: dev.jsonl, letters: yes}
    """
    (file := tmp_path / "data.yaml").write_text(f"sources: {{web: web.jsonl}}\neval:{entries}")
    assert load_data_file(file).eval == {
        "found": Task(f"{tmp_path}/quiz.jsonl"),
        "as_text": Source(f"{tmp_path}/quiz.jsonl", text_field="question"),
        "far": Task("gs://bucket/arc.jsonl", shape="arc", shots=5, examples=f"{tmp_path}/dev.jsonl", letters=True),
    }
    for entry, message in [
        ("quiz: {url: quiz.jsonl, task: arcc}", "one of: auto, hellaswag, arc"),
        ("quiz: {url: quiz.jsonl, shots: -1}", "`shots` is -1"),
        ("quiz: {url: quiz.jsonl, examples: quiz.jsonl}", "Say how many with `shots`"),
        ("quiz: {url: quiz.jsonl, shots: 1, text_field: q}", "is a task, and has the unknown setting 'text_field'"),
        ("web: quiz.jsonl", "an evaluation set has that name already"),
    ]:
        file.write_text(f"sources: {{web: web.jsonl}}\neval: {{{entry}}}")
        with pytest.raises(MarinError, match=message):
            load_data_file(file)


def test_examples_are_seeded_solved_and_never_the_item_or_its_copy(tmp_path):
    records = [*questions(5), {**questions(1)[0], "question": "ITEM  0?"}]
    first = prompts_of(tmp_path, write_task(tmp_path, "a", records, shots=4))
    for number, prompt in zip([*range(5), 0], first, strict=True):
        *examples, _ = prompt.shared.split("\n\n")
        assert sorted(int(example.rpartition("Answer: yes ")[2]) for example in examples) == [
            other for other in range(5) if other != number
        ]
    assert prompts_of(tmp_path, write_task(tmp_path, "b", records[::-1], shots=4)) == first[::-1]
    assert prompts_of(tmp_path, write_task(tmp_path, "c", records, shots=4, seed=1)) != first


def test_examples_from_a_file_keep_to_the_subject(tmp_path):
    solved = [{**record, "subject": "ab"[n % 2]} for n, record in enumerate(questions(6))]
    examples = write_task(tmp_path, "dev", solved).url
    (prompt,) = prompts_of(tmp_path, write_task(tmp_path, "task", [solved[1]], shots=2, examples=examples))
    assert sorted(prompt.shared.split("\n\n")) == [
        "Question: Item 1?\nAnswer:",
        "Question: Item 3?\nAnswer: yes 3",
        "Question: Item 5?\nAnswer: yes 5",
    ]


LONG = "Why does a kettle that stands on a high mountain come to the boil sooner than one at sea?"
QUIZ = [
    BEES,
    {"question": LONG, "choices": ["thin air", "cold"], "answer": 0},
    {"question": "Which of the following is true?", "choices": ["Owls hunt at night", "Cod fly"], "answer": 0},
    {"question": "Which metal is a liquid in a warm room?", "choices": ["tin", "mercury"], "answer": 1},
]
LEAKS = ["Q: what do bees make? Answer: Honey!", LONG.upper(), "What do bees make?\n(a) wool (b) honey (c) glass"]
HARMLESS = ["Which of the following is true? Nobody knows.", "What do bees make of us?", LONG[:50]]


def with_inside(passages, seed):
    """Each in the middle of a long paragraph, where the rule for documents would not find it."""
    return [f"{text} {passage} {text[::-1]}" for text, passage in zip(prose(seed, 9), passages, strict=False)]


def test_a_task_under_eval_is_kept_out_of_training_and_out_of_its_loss(tmp_path):
    leaking, harmless = with_inside(LEAKS, 1), with_inside(HARMLESS, 2)
    sources = {
        "web": write_source(tmp_path, "web", leaking + harmless + prose(3, 30)),
        "late": write_source(tmp_path, "late", with_inside(LEAKS, 4) + prose(5, 30), midtrain_only=True),
    }
    corpus = prepare(DataSpec(sources, eval={"quiz": write_task(tmp_path, "quiz", QUIZ)}))
    assert (list(corpus.eval), set(corpus.all_eval)) == (["web"], {"web", "late", "quiz"})

    resolve = build(tmp_path, *corpus.curated.values())
    held_out = set(texts_of(resolve(corpus.all_eval["web"].data)))
    assert held_out
    assert set(texts_of(resolve(corpus.curated["web"]))) == {*harmless, *prose(3, 30)} - held_out
    assert set(texts_of(resolve(corpus.curated["late"]))) < set(prose(5, 30))


def test_what_an_uncurated_source_keeps_of_the_eval_sets_is_reported(tmp_path):
    wiki = prose(6, 3)
    sources = {
        "web": write_source(tmp_path, "web", with_inside(LEAKS[1:2], 1) + prose(3, 5)),
        "raw": write_source(tmp_path, "raw", [*with_inside(LEAKS[:1], 2), f"Quoted: {wiki[2]}"], curate=False),
    }
    sets = {"wiki": write_source(tmp_path, "wiki", wiki), "quiz": write_task(tmp_path, "quiz", QUIZ)}
    found = {name: given.overlap for name, given in prepare(DataSpec(sources, eval=sets)).all_eval.items()}
    resolve = build(tmp_path, *found.values())
    assert read_overlap(resolve(found["wiki"])).tolist() == [False, False, True]
    assert read_overlap(resolve(found["quiz"])).tolist() == [True, False, False, False]


def test_overlap_is_found_in_every_shard_and_changes_no_training_data(tmp_path):
    web, fresh = prose(1, 120), prose(2, 4)
    random.Random(0).shuffle(mixed := web + with_inside(LEAKS[:1] + HARMLESS, 3))
    sources = {
        "web": write_source(tmp_path, "web", mixed),
        "late": write_source(tmp_path, "late", with_inside(LEAKS[1:2], 4), midtrain_only=True),
    }
    news = [fresh[0], web[7], fresh[1], f"{fresh[2]}\n\n{' '.join(web[90].split()[:20])}", fresh[3]]
    settings = {"eval": {"wiki": write_source(tmp_path, "wiki", prose(5, 3))}, "shard_megabytes": 0.02}
    extra = {"news": write_source(tmp_path, "news", news), "quiz": write_task(tmp_path, "quiz", QUIZ)}
    corpus = prepare(DataSpec(sources, extra_eval=extra, **settings))

    found = {name: given.overlap for name, given in corpus.extra_eval.items()}
    resolve = build(tmp_path, *found.values())
    assert read_overlap(resolve(found["news"])).tolist() == [False, True, False, True, False]
    assert read_overlap(resolve(found["quiz"])).tolist() == [True, True, False, False]
    assert texts_of(resolve(corpus.curated["web"])) == mixed

from pathlib import Path

import pytest
from upath import UPath

from marin import MarinError
from marin.data import DataSpec, Source, Task, load_data_file, mix, prepare

EXAMPLE = """
tokenizer: openai-community/gpt2
vocab_size: 50257
sources:
  web: {url: "web/*.jsonl.gz"}
  no: {url: "gs://bucket/code/*.parquet", text_field: content, pin: 2026}
  math: {url: math.jsonl, midtrain_only: true, curate: false}
eval:
  wiki: wiki.jsonl
mixture:
  pretrain: {web: 0.8, no: 1e-6}
  midtrain: {web quality=4-5: 0.4, math: 2}
"""


def load(folder, content):
    (folder / "data.yaml").write_bytes(content if isinstance(content, bytes) else content.encode())
    return load_data_file(folder / "data.yaml")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_data_file_means_what_it_says(tmp_path, encoding):
    spec = load(tmp_path, EXAMPLE.replace("\n", "\r\n").encode(encoding))
    assert spec.sources == {
        "web": Source(f"{tmp_path}/web/*.jsonl.gz"),
        "no": Source("gs://bucket/code/*.parquet", text_field="content", pin="2026"),
        "math": Source(f"{tmp_path}/math.jsonl", midtrain_only=True, curate=False),
    }
    assert spec.eval == {"wiki": Source(f"{tmp_path}/wiki.jsonl")}
    assert spec.mixture == {"pretrain": {"web": 0.8, "no": 1e-6}, "midtrain": {"web quality=4-5": 0.4, "math": 2}}
    assert prepare(spec).vocab_size == 50257


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("sources:", "source:", "Did you mean `sources`"),
        ("text_field", "textfield", "`sources.no` has the unknown setting 'textfield'. Did you mean `text_field`"),
        ("url: math.jsonl,", "", "`sources.math` has no `url`"),
        ("curate: false", "curate: never", "`sources.math.curate` is 'never', and must be true or false"),
        ("  math: {url", "  web: {url", "line 7 repeats 'web'"),
        ("  math: {url", "  ../up: {url", "cannot name a source"),
        ("  math: {url", "\tmath: {url", "not valid YAML"),
        ("web: 0.8", "wbe: 0.8", "names 'wbe', but its sources are: web, no"),
        ("web: 0.8", "math: 0.8", "'math', which is `midtrain_only`"),
        ("web: 0.8", "web: -1", "0 or more"),
        ("web: 0.8", "web: nan", "0 or more"),
        ("web: 0.8", "web: 80%", "`mixture.pretrain.web` is '80%', and must be a number"),
        ("web: 0.8", "web: 0,8", "`mixture.pretrain.8`"),
        ("web: 0.8, no: 1e-6", "web: 0", "at least one weight above 0"),
        ("quality=4-5", "quality=6", "quality runs from 1 to 5"),
        ("quality=4-5", "level=4", "Cannot read the mixture key"),
        ("math: 2", "topic=1: 2", "select some of the same data"),
        ("midtrain:", "anneal:", "unknown setting 'anneal'"),
        ("wiki.jsonl", "[a.jsonl, b.jsonl]", "`eval.wiki` must consist of"),
        ("vocab_size: 50257", "topics: 0", "`topics` is 0, and must be between 1 and 1,000"),
        ("vocab_size: 50257", "topics: !!int x", "`topics` is 'x', and must be a whole number"),
        ("vocab_size: 50257", "topics: " + "9" * 5000, "must be a whole number"),
        ("vocab_size: 50257", "[a]: 1", "line 3 has a list or a mapping where a name belongs"),
        ("vocab_size: 50257", "<<: 1", "`<<` takes a mapping"),
        ("math.jsonl", r'"a\0b"', "line 7 has a NUL"),
        ("math.jsonl", r'"\U99999999"', "not valid YAML"),
        ("curate: false", "encoding: zip", "`encoding` is 'zip'"),
        ("curate: false", "delimiter: ab", "`delimiter` is 'ab'"),
        (EXAMPLE, "", "`sources` is missing"),
        (EXAMPLE, "[" * 5000, "nested too deeply"),
    ],
    ids=lambda text: text[:20],
)
def test_a_mistake_is_named_before_anything_runs(tmp_path, old, new, message):
    with pytest.raises(MarinError, match=f"data.yaml.*{message}"):
        load(tmp_path, EXAMPLE.replace(old, new))


def test_settings_can_be_shared_and_any_word_is_a_name(tmp_path):
    spec = load(tmp_path, "sources:\n a: &a {url: a, text_field: body, pin: 1}\n null: {<<: *a, url: b, pin: ~}")
    assert spec.sources["null"] == Source(tmp_path / "b", text_field="body")


def test_python_takes_what_a_data_file_does(tmp_path):
    spec = DataSpec(
        {
            "web": tmp_path / "web/*.jsonl.gz",
            "no": {"url": UPath("gs://bucket/code/*.parquet"), "text_field": "content", "pin": 2026},
            "math": Source(tmp_path / "math.jsonl", midtrain_only=True, curate="false", text_field=None),
        },
        eval={"wiki": f"{tmp_path}/wiki.jsonl"},
        extra_eval=None,
        mixture={"pretrain": {"web": 0.8, "no": "1e-6"}, "midtrain": {"web quality=4-5": 0.4, "math": 2}},
        tokenizer="openai-community/gpt2",
        vocab_size=50257.0,
    )
    assert spec == load(tmp_path, EXAMPLE)

    quiz = tmp_path / "quiz.jsonl"
    quiz.write_text('{"question": "What floats?", "choices": ["cork", "iron"], "answer": 0}')
    sets = {"found": quiz, "said": {"url": quiz, "task": True, "shots": 1, "examples": quiz}}
    spec = DataSpec({"a": "a.jsonl"}, eval=sets, tokenizer=Path("mine"))
    assert spec.eval == {"found": Task(str(quiz)), "said": Task(str(quiz), shots=1, examples=str(quiz))}
    assert spec.tokenizer == str(Path.cwd() / "mine")


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Source(["a", "b"]), "`url` must be one value"),
        (lambda: Source(None), "`url` must be one value"),
        (lambda: Source("a", max_bad_records=1.5), "`max_bad_records` is 1.5, and must be a whole number"),
        (lambda: DataSpec(["a.jsonl"]), "`sources` must consist of"),
        (lambda: DataSpec({"a": {"url": "a", "textfield": "b"}}), "Did you mean `text_field`"),
        (lambda: DataSpec({"a": Task("a")}), "`sources.a` is a task"),
    ],
)
def test_a_mistake_in_python_is_named_too(make, message):
    with pytest.raises(MarinError, match=message):
        make()


def test_a_name_too_long_for_a_file_ends_in_a_message():
    with pytest.raises(MarinError, match="File name too long"):
        prepare(DataSpec({"a": "a.jsonl"}, tokenizer="./" + "a" * 5000))


def test_a_missing_file_is_named(tmp_path):
    with pytest.raises(MarinError, match=r"Cannot read the data file .*absent\.yaml.*`sources: "):
        load_data_file(tmp_path / "absent.yaml")


@pytest.mark.parametrize("scale", ["gpu", "node", "full"])
def test_the_public_corpora_are_pinned_and_their_plan_compares_tokens_held_with_tokens_needed(scale):
    spec = load_data_file(Path(__file__).parents[2] / f"experiments/data/{scale}.yaml")
    assert all(source.pin for source in spec.sources.values())
    facts = mix("mix", prepare(spec, topics=40), tokens=10**10, context=4096).step.facts
    assert facts["tokens_needed"] == 10**10
    assert facts["tokens_held"] == sum(source.tokens for source in spec.sources.values())

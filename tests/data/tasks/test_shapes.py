"""Named shapes, templates and `auto`. All the items are model-written."""

import pytest
from upath import UPath

from marin import MarinError
from marin.data import Task, Template, load_data_file, read_stats
from marin.data.tasks.eval_sets import eval_set
from marin.data.tasks.files import items_in
from marin.data.tasks.joining import gap_between
from tests.data.corpora import build
from tests.data.tasks.published import CORK, SETS, agieval
from tests.data.tasks.test_tasks import BEES, prompts_of, spelt, write_task

MMLU_HEADING = "The following are multiple choice questions (with answers) about college biology.\n\n"
# What lm-evaluation-harness 0.4.13 asks for record 1 of each set, with a bar before the right answer, and that answer's
# index. Last is the shape that `auto` takes, where that is one of Marin's own.
AS_IN_HARNESS = {
    "hellaswag": ("Food: How to boil water. Fill a pot. | stir it.", 1, "hellaswag"),
    "arc_easy": ("Question: What do bees make? \nAnswer:| honey", 1, "arc"),
    "mmlu": (f"{MMLU_HEADING}Which _ group is $x_1$?\nA. B\nB. A \nC. 4\nD. O 1\nAnswer:| B", 1, "mmlu"),
    "leaderboard_mmlu_pro": ("How far is ___ from 1? \nA. 0 ___ m\nB. 1 ___ m\nC. 2 ___ m\nD. 3 ___ m\nAnswer:| C", 2),
    "piqa": ("Question: To dry 1 cups,\nAnswer:|  fill them.", 1),
    "social_iqa": ("Q: Robin won 1 races. How does Robin feel?\nA:| cold", 1),
    "winogrande": ("ice| was colder.", 1, "winogrande"),
    "boolq": (f"{CORK}\nQuestion: do 1 corks float?\nAnswer:| no", 0),
    "openbookqa": ("In water, 1 corks| float", 0),
    "sciq": ("\nQuestion: What floats for 1 days?\nAnswer:| cork", 3),
    "copa": ("Road 1 was wet therefore|  i sang.", 1),
    "commonsense_qa": (
        "Question: Where do bees live?\nA. hive\nB. sea\nC. bank\nD. moon\nE. bus 1\nAnswer:| B",
        1,
        "arc",
    ),
    "lambada_openai": ("He kept 1 bees.\n\n“They | make\nhoney", 0),
    "lambada_standard": ("He kept 1 bees.\n\n“They | make\nhoney", 0),
    "agieval": (
        f"{CORK}Q: What floats on day 1? Answer Choices: (A)iron (B)cork\nA: Among A through B, the answer is| (A)iron",
        0,
    ),
}


def read(folder, *records, shape="auto"):
    """The shape, the items and the warnings, without the cost of a step."""
    warnings = []
    return *items_in([UPath(write_task(folder, "task", records).url)], shape, None, None, warnings.append), warnings


def solved(item):
    return f"{item.lead}{item.text}{item.cue}|{item.gap}{item.choices[item.answer]}"


@pytest.mark.parametrize("name", AS_IN_HARNESS)
def test_a_published_set_is_worded_as_in_the_harness_and_known_by_its_fields(tmp_path, name):
    (expected, answer, *own), record = AS_IN_HARNESS[name], SETS[name][1](1)
    (prompt,) = prompts_of(tmp_path, write_task(tmp_path, "task", [record], shape=f"harness:{name}"))
    assert (spelt(prompt)[0][answer], prompt.answer) == (expected, answer)
    shape, (item,), warnings = read(tmp_path, record)
    assert ([shape], item.answer, warnings) == (own or [f"harness:{name}"], answer, [])


def test_examples_are_the_ones_that_the_harness_draws(tmp_path):
    def first(name, shots):
        record = SETS[name][1]
        examples = write_task(tmp_path, "dev", map(record, range(4, 12))).url
        task = write_task(tmp_path, name, [record(0)], shape=f"harness:{name}", shots=shots, examples=examples)
        return prompts_of(tmp_path, task)[0].shared

    assert (
        first("copa", 2)
        == "Road 11 was wet therefore  i sang.\n\nRoad 4 was wet because  it rained.\n\nRoad 0 was wet because"
    )
    assert first("lambada_standard", 1).startswith("He kept 11 bees.\n\n“They   make\nhoney\n\nHe kept 0")
    assert first("mmlu", 1).startswith(
        f"{MMLU_HEADING}Which _ group is $x_4$?\nA. B\nB. A \nC. 4\nD. O 4\nAnswer: A\n\nW"
    )


def test_an_item_is_never_its_own_example_as_it_can_be_in_the_harness(tmp_path):
    task = write_task(tmp_path, "task", map(SETS["sciq"][1], range(3)), shape="harness:sciq", shots=2)
    for prompt in prompts_of(tmp_path, task):
        assert [prompt.shared.count(f"for {n} days") for n in range(3)] == [1, 1, 1]


def test_the_authors_agieval_files_give_the_hubs_prompts(tmp_path):
    record = {"passage": CORK, "question": "What floats on day 1?", "options": ["(A)iron", "(B)cork"], "answer": None}
    for label in (["A", "B"], "AB"):
        given = record | {"label": label, "other": {"solution": "Try both."}}
        assert read(tmp_path, given) == read(tmp_path, agieval(1))
    _, (item,), _ = read(tmp_path, record | {"passage": None, "question": "什么会浮", "label": "B"})
    assert solved(item) == "问题\uff1a什么会浮 选项\uff1a(A)iron (B)cork\n答案\uff1a从A到B, 我们应选择| (B)cork"


@pytest.mark.parametrize(
    "question",
    [r"Write $(1011)_{2}$ in base ten.", "Name the sign _.", "What is [MASK]?", "Say what ___ stands for in forms."],
)
def test_a_question_is_never_cut(tmp_path, question):
    assert solved(read(tmp_path, {"question": question, "answer": "11"})[1][0]) == f"Question: {question}\nAnswer:| 11"


@pytest.mark.parametrize(
    ("record", "expected"),
    [
        ({"question": "Six is twice ___.", "answer": 3}, "Six is twice| 3"),
        ({"sentence": r"$\sum_{i} (a)_2$ and `_` give _.", "answer": 3}, r"$\sum_{i} (a)_2$ and `_` give| 3"),
        ({"sentence": "蜜蜂酿_。", "answer": "蜜"}, "蜜蜂酿|蜜"),
        ({"ctx_a": "他拿起锅。", "ctx_b": "他", "endings": ["飞走", "搅拌"], "label": 1}, "他拿起锅。他|搅拌"),
        ({"question": "Which?", "options": ["x", "y"], "answer": None, "label": 1}, "Question: Which?\nAnswer:| y"),
    ],
)
def test_an_answer_goes_where_it_belongs(tmp_path, record, expected):
    assert solved(read(tmp_path, record)[1][0]) == expected


def test_a_space_joins_a_context_and_its_answer_only_in_scripts_that_have_spaces():
    spaced = ["벌이 만드는 것은 꿀", "मधुमक्खी बनाती है शहद", "يصنع النحل العسل", "ንብ ማር", "Yum 🐝 honey", "Cat is 猫"]
    spaced += ["ราคา 12 บาท", "It reads 猫, or neko", "བོད། ཡིག"]
    for context, _, answer in (text.rpartition(" ") for text in spaced):
        assert gap_between(context, [answer]) == " ", context
    unspaced = ["ผึ้งทำ น้ำผึ้ง", "ເຜິ້ງເຮັດ ນ້ຳເຜິ້ງ", "ឃ្មុំធ្វើ ទឹកឃ្មុំ", "ပျား ရည်", "སྦྲང་ རྩི", "コーヒー です", "ﾊﾁﾐﾂ ﾃﾞｽ"]
    unspaced += ["他今年12 岁", "我用Python 写", "答案是 42", "他说\uff1a“ 你好", "ንብ፡ ማር"]
    for context, answer in map(str.split, unspaced):
        assert gap_between(context, [answer]) == "", context


@pytest.mark.parametrize(
    ("choices", "answers", "expected"),
    [
        (["O", "A", "B", "AB"], ["O", "A", "B"], [0, 1, 2]),
        (["O", "A", "B", "AB"], ["D", "A", "B"], [3, 0, 1]),
        ([2, 1, 40], [40, 2], [2, 0]),
        (["2", "1", "40"], [2], [2]),
        (["2", "1", "40"], ["0", "2"], [0, 2]),
    ],
)
def test_a_tasks_answers_settle_what_each_of_them_means(tmp_path, choices, answers, expected):
    records = [BEES | {"choices": choices, "answer": answer} for answer in answers]
    assert [item.answer for item in read(tmp_path, *records)[1]] == expected


@pytest.mark.parametrize(
    ("record", "message"),
    [
        (BEES | {"choices": ["O", "A"], "answer": "A"}, "its answer is both the text of 'A' and the letter of 'O'"),
        (BEES | {"choices": ["1", "2"], "answer": "1"}, "its answer is both .*`answer_is: text or index`"),
        (BEES | {"body": "fog"}, "the model would not see its 'body'.*`task: mmlu`"),
        (BEES | {"dialogue": [{"says": "雾"}]}, "the model would not see its 'dialogue'"),
        (BEES | {"source": "The ferry was held up by fog."}, "the model would not see its 'source'"),
        (SETS["piqa"][1](0) | {"hint": "Use a cloth"}, "the model would not see its 'hint'"),
        (SETS["piqa"][1](0) | {"label": -1}, "its 'label' is -1, and must be 0 or 1. Published test splits"),
        ({"context": "Bees", "target": "hum", "prompt": "Go on"}, "the model would not see its 'prompt'"),
        ({"question": "How many?", "answer": "2*3 = <<2*3=6>>6\n#### 6"}, "its 'answer' is a worked solution"),
        (
            {"question": "How many?", "answer": "Ann has two and gets four more. So she has six."},
            "its 'answer' is a wo",
        ),
        ({"question": "How many?", "answer": "6", "solution": "Add them."}, "its 'solution' is a worked solution"),
        ({"question": "How many?", "answer": "14", "sum": "2 + 3 * 4"}, "the model would not see its 'sum'"),
        ({"problem": "How many?", "solution": r"\boxed{6}"}, "its 'solution' is a worked solution"),
    ],
)
def test_auto_refuses_what_it_would_have_to_guess(tmp_path, record, message):
    with pytest.raises(MarinError, match=f"task.jsonl, line 1: {message}"):
        read(tmp_path, record)


def test_ids_and_metadata_are_no_obstacle_and_a_named_shape_only_warns(tmp_path):
    metadata = {"qID": "bees one", "category": "farm life", "meta": {"note": "Any text."}, "code": "q-17", "hint": ""}
    assert read(tmp_path, BEES | metadata)[2] == []
    assert read(tmp_path, {"question": "Who?", "answer": "Dr. Martin Luther King Jr. of Atlanta in Georgia"})[2] == []
    (warning,) = read(tmp_path, *[BEES | {"body": "fog"}] * 2, shape="mmlu")[2]
    assert warning.endswith("line 1: the model would not see its 'body'.")


FERRY = {"the body": "The ferry was held up by fog.", "q": "Why was it late?", "a": "ice", "b": "fog", "right": "2"}


def test_a_template_words_any_other_set_and_the_log_shows_it(tmp_path):
    write_task(tmp_path, "quiz", [FERRY])
    (tmp_path / "data.yaml").write_text(r"""
        sources: {web: web.jsonl}
        eval:
          quiz:
            url: quiz.jsonl
            template:
              prompt: "Read: {{ record['the body'] }}\nQ: {{ q }}\nA:"
              choices: ["{{ a }}", "{{ b }}"]
              answer: right | int - 1
    """)
    task = load_data_file(tmp_path / "data.yaml").eval["quiz"]
    asked = "Read: The ferry was held up by fog.\nQ: Why was it late?\nA:"
    assert spelt(*prompts_of(tmp_path, task)) == ([f"{asked}| ice", f"{asked}| fog"], 1)
    data = eval_set("task", task).data
    assert read_stats(build(tmp_path, data)(data))["shape"] == "template"
    (log,) = tmp_path.glob("store/task/prompts/*/*.logs/*.log")
    assert f"The task's shape is template. Its first prompt:\n{asked}\nThe right answer: ' fog'" in log.read_text()
    # Curation looks for the item without the template's words.
    assert read(tmp_path, FERRY, shape=task.template)[1][0].solved == f"{FERRY['the body']}\nWhy was it late? fog"


def test_a_template_says_what_an_answer_is_and_what_joins_it(tmp_path):
    groups = {"q": "Which group?", "options": ["O", "A"], "a": "A"}
    for settings, expected in [
        ({"choices": "options", "answer_is": "text"}, "Which group?| A"),
        ({"choices": "{{ options }}", "answer_is": "letter", "gap": "\n"}, "Which group?|\nO"),
        ({}, "Which group?| A"),
    ]:
        assert solved(read(tmp_path, groups, shape=Template("{{ q }}", answer="a", **settings))[1][0]) == expected


@pytest.mark.parametrize(
    ("template", "message"),
    [
        ("{{ q }}", "needs a `prompt` and an `answer`"),
        ({"prompt": "{q}", "answer": "a"}, "shows no field"),
        ({"prompt": "{{ q", "answer": "a"}, "`prompt` is not valid Jinja"),
        ({"prompt": {"q": None}, "answer": "a"}, "Put each in quotes"),
        ({"prompt": "{{ q }}", "answer": "a", "choice": "b"}, "unknown setting 'choice'"),
        ({"prompt": "{{ question }}", "answer": "a"}, "line 1: .*`prompt` fails .*'question' is undefined.*'q'"),
        ({"prompt": "{{ q }}", "answer": "label"}, "line 1: .*`answer` fails .*'label' is undefined"),
        ({"prompt": "{{ q }}", "answer": "a", "choices": "[b, c]"}, "line 1: .*'c' is undefined"),
        ({"prompt": "{{ q }} {{ [a, b] }}", "answer": "a"}, "line 1: the template would show .*join"),
        ({"prompt": "{{ q.__class__.__mro__ }}", "answer": "a"}, "line 1: .*unsafe"),
    ],
)
def test_a_bad_template_is_explained(tmp_path, template, message):
    with pytest.raises(MarinError, match=message):
        read(tmp_path, FERRY, shape=Task("task.jsonl", template=template).template)


def test_settings_that_contradict_a_shape_are_refused():
    for settings, message in [
        ({"shape": "piqa"}, "Did you mean harness:piqa"),
        ({"shape": "harness:triviaqa"}, "Any other set takes a `template`"),
        ({"shape": "harness:piqa", "letters": True}, "would change the wording"),
        ({"shape": "arc", "template": {"prompt": "{{ q }}", "answer": "a"}}, "Remove one of them"),
    ]:
        with pytest.raises(MarinError, match=message):
            Task("task.jsonl", **settings)

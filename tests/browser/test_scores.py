"""The page of scores gives the report's warnings with its figures."""

from dataclasses import replace

from marin.evaluate.scores import SCORES_FILE, Scores, SetScore, TaskScore, write_scores
from tests.browser.outputs import launch, writing

TEXT = SetScore(
    loss=3, loss_se=None, bits_per_byte=1, bits_per_byte_se=None, loss_with_ends=3, tokens=9, bytes=9, documents=8
)
TASK = TaskScore(
    accuracy=0.9,
    accuracy_se=None,
    normalised_accuracy=0.9,
    normalised_accuracy_se=None,
    chance=0,
    bits_per_byte=None,
    items=10,
    shots=5,
    truncated=0,
)
CLEAN = Scores(context=64, open_model=False, sets={"web": TEXT}, tasks={"quiz": TASK}, macro=None, micro=None)
WARNINGS = [
    "quiz, without the overlap 4 items, 5 shots 25.0% 25.0%",
    "web, without the overlap 6 documents 2.0000 2.0000",
    "3 of the 10 items of quiz did not fit the context of ours",
    "The contexts differ",
    "An open model may have been trained on any of these sets",
]


def warnings_of(site, folder, models):
    write_scores(folder, models)
    launch(site, writing("evaluate", {SCORES_FILE: (folder / SCORES_FILE).read_bytes()}))
    page = site.text("scores")
    assert "90.0% 90.0%" in page
    return [warning for warning in WARNINGS if warning in page]


def test_what_flatters_a_score_is_said_beside_it(site, tmp_path):
    assert warnings_of(site, tmp_path, {"ours": CLEAN, "theirs": CLEAN}) == []
    text = replace(TEXT, overlapping=2, unseen=replace(TEXT, documents=6, bits_per_byte=2))
    task = replace(TASK, truncated=3, overlapping=6, unseen=replace(TASK, items=4, accuracy=0.25))
    ours = replace(CLEAN, sets={"web": text}, tasks={"quiz": task})
    models = {"ours": ours, "theirs": replace(ours, context=128, open_model=True)}
    assert warnings_of(site, tmp_path, models) == WARNINGS

"""A store of the first release opens whole and stays cached. If this fails, mend the code or add a migration."""

import json
import tarfile

import pytest

from marin import run_steps
from marin.cli import main
from marin.data import read_composition, read_mixture, read_stats, read_tokenizer
from marin.evaluate import evaluate, load_export, read_samples, read_scores
from marin.executor import Store
from marin.report import read_report
from marin.scaling import forecast, read_comparison, read_fit, read_forecast, read_sweep
from marin.train import fork, read_run
from tests.compatibility import format_1
from tests.compatibility.make_store import ARCHIVE

# As the first release read them.
FINAL_LOSS, FORECAST, BITS_PER_BYTE = 3.709282903317, 4.1157995994184855, 3.0210508211595295
LOGITS = [-1.6732, 0.6787, -1.6163]


@pytest.fixture
def lab(tmp_path):
    with tarfile.open(ARCHIVE) as archive:
        archive.extractall(tmp_path, filter="tar")
    return tmp_path


def launch(lab, *steps, **flags):
    return run_steps(steps, prefix=lab / "store", **flags)


def test_every_result_stays_cached_and_sound(lab):
    own = format_1.shouting(lab, "done"), format_1.shouting(lab, "kept", times=2)
    outcome = launch(lab, *format_1.voyage(lab).values(), *own, dry_run=True)
    assert set(outcome.states.values()) == {"cached"}
    assert (outcome["own/kept"].path / "text").read_text() == "AHOY "
    assert main(["verify", "--prefix", str(lab / "store")]) == 0


def test_every_record_opens(lab, capsys):
    store = Store(lab / "store")
    endings = {attempt.status for name in store.names() for attempt in store.current(name).attempts}
    assert endings == {"done", "failed", "lost", "preempted", "interrupted", "cancelled"}
    assert store.current("toy/report").pinned and store.current("toy/ladder/rung1").result.gone
    assert store.launches()[-1].steps["toy/report"]["key"] == store.current("toy/report").key
    for name in store.names():
        assert main(["show", name, "--json", "--prefix", store.prefix]) == 0
        assert json.loads(capsys.readouterr().out)["name"] == name
    for command in (["ls", "--all"], ["gc"], ["lineage", "toy/export"], ["table", "hero"], ["batch", "toy/hero", "3"]):
        assert main([*command, "--prefix", store.prefix]) == 0


@pytest.mark.parametrize("name", ["failed", "lost", "preempted", "interrupted"])
def test_an_unfinished_run_resumes_from_its_part(lab, name):
    step = format_1.shouting(lab, name)
    assert launch(lab, step, dry_run=True).reasons[step.name].endswith("resumes from 1 part")
    assert (launch(lab, step)[step].path / "text").read_text() == "AHOY "


def test_every_reader_gives_what_was_stored(lab):
    outcome = launch(lab, *format_1.voyage(lab).values())
    assert outcome.ran == []
    hero, outlook = read_run("toy/hero", prefix=lab / "store"), read_forecast(outcome["toy/forecast"])
    assert (len(hero.metrics), hero.final_loss, hero.config["optimizer.lr"]) == (120, FINAL_LOSS, 0.03)
    assert outlook.final.loss == hero.forecast["final"]["loss"] == FORECAST
    assert len(read_fit(outcome["toy/fit"]).rungs) == 3
    assert read_report(outcome["toy/report"])["final_loss"] == FINAL_LOSS
    scores = read_scores(outcome["toy/evaluate"])["hero"]
    assert (scores.bits_per_byte, scores.tasks["quiz"].items) == (BITS_PER_BYTE, 2)
    assert [each.prompt for each in read_samples(outcome["toy/samples"])] == ["the"]
    assert read_comparison(outcome["toy/compare"]).variants["slow"].ladder.worth.value < 1
    assert read_sweep(outcome["toy/sweep/best"]).best == 0.03
    assert read_stats(outcome["data/prose/read"])["documents"] == 400
    assert read_tokenizer(outcome["data/corpus/tokenizer"]).vocab_size == 300
    assert read_mixture(outcome["toy/mix/midtrain"])["phase"] == "midtrain"
    assert read_composition(outcome["toy/composition"])["cells"]


def test_a_fit_without_a_revision_keeps_its_numbers(lab):
    steps = format_1.voyage(lab)
    fitted, outlook = steps["toy/fit"], steps["toy/forecast"]
    again = forecast("toy/again", fitted, outlook.config.target)

    outcome = launch(lab, outlook, again, backend="inline")

    stored, repeated = (read_forecast(outcome[step]) for step in (outlook, again))
    assert outcome.ran == ["toy/again"] and repeated.fit.revision == 1
    for old, new in zip([stored.final, *stored.curve], [repeated.final, *repeated.curve], strict=True):
        assert vars(new) == pytest.approx(vars(old), rel=1e-9)


@pytest.mark.slow
def test_the_checkpoint_trains_on_as_it_did_and_the_export_loads(lab):
    steps = format_1.voyage(lab)
    hero = steps["toy/hero/midtrain"]
    again = fork("toy/again", hero, at=96)
    scores = evaluate("toy/rescored", {"hero": hero}, hero.config.eval_sets)
    outcome = launch(lab, again, scores, *steps.values())
    assert outcome.ran == ["toy/again", "toy/rescored"]
    new, old = (read_run(outcome[step]) for step in (again, hero))
    assert [row.loss for row in new.metrics] == pytest.approx([row.loss for row in old.metrics], rel=1e-3)
    assert read_scores(outcome[scores])["hero"].bits_per_byte == pytest.approx(BITS_PER_BYTE, rel=1e-4)
    model = load_export(outcome["toy/export"])
    assert model.logits(model.encode("the ladder"))[-1, :3].tolist() == pytest.approx(LOGITS, abs=1e-3)

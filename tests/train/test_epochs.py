import dataclasses
import random

import pytest

from marin import ExecutorStep, MarinError, run_steps
from marin.data import mix, prepare, read_epochs, read_mixture, read_stats
from marin.train import fork, midtrain, pretrain
from marin.train.epochs import require_within_cap
from marin.train.steps import whole_run

UPDATE = 8 * 16  # tokens


def check(config, ctx):
    require_within_cap(config)


def capped(tiny, max_epochs):
    return prepare(dataclasses.replace(tiny.corpus.spec, max_epochs=max_epochs), vocab_size=300, topics=2)


def run(tiny, *steps):
    return run_steps(list(steps), prefix=str(tiny.prefix), backend="inline")


def checked(tiny, step):
    """Run only the training step's check, so without the checkpoint that it starts from."""
    config = dataclasses.replace(step.config, start=step.config.start and tiny.even.plan)
    run(tiny, ExecutorStep("epochs/check", check, config))


@pytest.fixture
def epoch(tiny):
    """The updates in one pass over the corpus."""
    steps = [cells.step for cells in tiny.corpus.cells.values()]
    outcome = run(tiny, *steps)
    return sum(read_stats(outcome[step])["tokens"] for step in steps) // UPDATE


def test_a_run_longer_than_its_mixture_is_refused_only_if_it_breaks_the_cap(tiny, epoch):
    mixture = mix("epochs/mix", capped(tiny, 1), tokens=1000, context=16)

    def lasting(steps, **changes):
        return pretrain("epochs/run", tiny.changed(steps=steps, pretrain_share=1, **changes), mixture, tiny.corpus.eval)

    checked(tiny, lasting(epoch))
    with pytest.raises(MarinError, match=r"repeat `\w+ topic=\d quality=\d` 1.02 times.*planned for 992\. Give `mix`"):
        run(tiny, lasting(round(1.02 * epoch)))
    with pytest.raises(MarinError, match=r"from 0\.1 of the data"):
        checked(tiny, lasting(epoch // 2, data_share=0.1))


def test_phases_count_together_and_only_a_fork_that_extends_the_run_is_exempt(tiny, epoch):
    corpus = capped(tiny, 1)
    even = mix("epochs/even", corpus, tokens=1000, context=16)
    code = mix("epochs/code", corpus, tokens=1000, context=16, weights={"code": 1})
    first = pretrain("epochs/first", tiny.changed(steps=epoch), even, corpus.eval)
    second = midtrain("epochs/second", first, even)
    longer = fork("epochs/longer", second, at=10, steps=3 * epoch)
    for allowed in (
        first,
        second,
        longer,
        fork("epochs/again", longer, at=20),
        fork("epochs/big", second, 10, batch=16),
    ):
        checked(tiny, allowed)
    for refused in (midtrain("epochs/second", first, code), fork("epochs/swap", second, at=10, mixture=code)):
        with pytest.raises(MarinError, match="would repeat `code topic"):
            checked(tiny, refused)


def test_a_hero_at_the_cap_and_its_rungs_pass(tiny, epoch):
    corpus, rng = capped(tiny, 8), random.Random(0)
    hero = tiny.changed(steps=7 * epoch)
    early, planned = hero.tokens_at(hero.pretrain_steps), {"run_tokens": hero.total_tokens, "context": 16}
    first = mix("epochs/early", corpus, tokens=early, weights={"code": 1, "prose": 1.2}, **planned)
    weights = {"code": 1, "prose": 50}
    last = mix(
        "epochs/late", corpus, "midtrain", tokens=hero.total_tokens - early, previous=first, weights=weights, **planned
    )
    assert read_mixture(run(tiny, last.step)[last.step])["weights"][1]["capped"]
    for steps in (hero.steps, 22, 23, *rng.sample(range(24, hero.steps), 5)):
        rung = tiny.changed(steps=steps, data_share=float(f"{steps / hero.steps:.6g}"))
        checked(tiny, whole_run("epochs/rung", rung, first, last, corpus.eval))


@pytest.mark.slow
def test_a_run_records_the_epochs_that_it_trained(tiny, epoch, capsys):
    mixture = mix("epochs/short", tiny.corpus, tokens=1000, context=16)
    step = pretrain("epochs/trained", tiny.changed(data_share=0.005), mixture, tiny.corpus.eval)
    (account,) = read_epochs(run(tiny, step)[step])
    (row,) = account["weights"]
    assert account["tokens"] == row["tokens"] == 32 * UPDATE
    assert row["total_epochs"] == 32 * UPDATE / row["available"] == pytest.approx(32 / epoch / 0.005, rel=0.25)
    assert f"is repeated {row['total_epochs']:.1f} times" in "".join(capsys.readouterr())

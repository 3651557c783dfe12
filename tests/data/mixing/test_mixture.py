import asyncio
import collections
import dataclasses
import itertools
import random
import re

import numpy as np
import pytest

from marin import MarinError
from marin.data import DataSpec, Mixture, mix, prepare, read_mixture, read_stats
from marin.data.mixing import pools
from marin.data.mixing.provenance import trace_sequences
from marin.data.mixing.sequences import Sequences
from marin.data.selection import check_weights
from marin.executor.config.encoding import encode_config
from tests.data.corpora import build, prose, texts_of, write_source

CONTEXT = 16


@dataclasses.dataclass
class Lab:
    folder: object
    spec: DataSpec

    def corpus(self, **changes):
        return prepare(dataclasses.replace(self.spec, **changes), vocab_size=300, topics=2)

    def mix(self, weights, sequences=1000, phase="pretrain", max_epochs=None, **options):
        corpus = self.corpus(max_epochs=max_epochs)
        return mix(
            f"mix/{phase}", corpus, phase, tokens=sequences * CONTEXT, context=CONTEXT, weights=weights, **options
        )

    def resolved(self, declared):
        return build(self.folder, declared)(declared)

    def open(self, mixture):
        resolve = build(self.folder, mixture.plan, *mixture.sources.values())
        return Mixture(resolve(mixture.plan), {name: resolve(cells) for name, cells in mixture.sources.items()})

    def account(self, mixture):
        return read_mixture(self.resolved(mixture.step.output))

    def sequences(self, *phases, seed=0, share=1.0):
        def opened(first, weights, context=CONTEXT):
            return first, self.open(self.mix(weights)), context

        return Sequences([opened(*phase) for phase in phases], seed=seed, share=share)


@pytest.fixture(scope="module")
def lab(tmp_path_factory):
    folder = tmp_path_factory.mktemp("mixture")
    sources = {"big": write_source(folder, "big", prose(1, 150)), "small": write_source(folder, "small", prose(2, 30))}
    return Lab(folder, DataSpec(sources, shard_megabytes=0.05))


def by_name(rows):
    return {row["name"]: row for row in rows}


def places(sequences, indices, source):
    """Where the sequences that come from `source` start."""
    origins = (sequences.origin(index) for index in indices)
    return [ranges[0][:2] for (name, _), ranges in origins if name == source]


def test_the_account_is_what_training_reads(lab):
    weights = {"big quality=1-3": 1, "big quality=4-5": 2, "small": 1}
    account, sequences = lab.account(lab.mix(weights)), lab.sequences((0, weights))
    drawn = collections.Counter(sequences.origin(index)[0][0] for index in range(1000))
    assert {name: row["tokens"] for name, row in by_name(account["sources"]).items()} == {
        name: count * CONTEXT for name, count in drawn.items()
    }
    for key, row in by_name(account["weights"]).items():
        assert row["requested"] == weights[key] / 4
        assert row["realised"] == pytest.approx(row["requested"], abs=0.0011)
    small = by_name(account["sources"])["small"]
    assert small["epochs"] == small["tokens"] / read_stats(lab.resolved(lab.corpus().tokens["small"]))["tokens"]


def test_without_weights_sources_count_by_size(lab):
    big, small = lab.account(lab.mix(None))["sources"]
    assert big["epochs"] == pytest.approx(small["epochs"], rel=0.03)


def test_a_run_split_with_the_same_weights_reads_the_same_batches(lab):
    weights, indices = {"big": 2, "small": 1}, np.arange(20_000)
    unbroken = lab.sequences((0, weights)).read(indices)
    for split in (
        lab.sequences((0, weights), (803, weights)),
        lab.sequences((0, weights), (1, weights), (9000, weights)),
    ):
        assert np.array_equal(split.read(indices), unbroken)
    assert np.array_equal(lab.sequences((0, weights)).read([19_999, 3])[0], unbroken[0][[19_999, 3]])
    assert not np.array_equal(lab.sequences((0, weights), seed=1).read(indices)[0], unbroken[0])


def test_a_new_mixture_continues_each_source_without_repeating_it(lab):
    sequences = lab.sequences((0, {"big": 1, "small": 1}), (700, {"big quality=5": 1, "big quality=1-4": 3}))
    seen = places(sequences, range(2500), "big")
    assert len(set(seen)) == len(seen) == 350 + 1800


def test_a_phase_may_have_a_longer_context(lab):
    sequences = lab.sequences((0, {"big": 1}), (10, {"big": 1}, 40))
    assert (sequences.read([9])[0].shape, sequences.read([10])[0].shape) == ((1, CONTEXT + 1), (1, 41))


def test_a_rung_repeats_data_as_its_hero_does(lab):
    weights = {"big": 1, "small": 3}
    hero = places(lab.sequences((0, weights)), range(4000), "small")
    rung = places(lab.sequences((0, weights), share=0.25), range(1000), "small")
    assert len(hero) / len(set(hero)) > 2
    assert len(rung) / len(set(rung)) == pytest.approx(len(hero) / len(set(hero)), rel=0.05)


def test_ranges_from_storage_equal_the_copy_in_memory(lab, monkeypatch):
    in_memory = lab.sequences((0, {"all": 1})).read(range(3000))
    monkeypatch.setattr(pools, "IN_MEMORY_TOKENS", 0)
    assert np.array_equal(lab.sequences((0, {"all": 1})).read(range(3000)), in_memory)


def test_segments_and_provenance_follow_the_documents(lab):
    sequences, corpus = lab.sequences((0, {"small": 1}, 700)), lab.corpus()
    tokens, segments = sequences.read(range(10))
    known = texts_of(lab.resolved(corpus.curated["small"]))
    for row, traced in enumerate(trace_sequences(sequences, range(10), lab.resolved(corpus.tokenizer))):
        documents = traced["documents"]
        assert [token for document in documents for token in document["tokens"]] == tokens[row].tolist()
        assert [i for i, document in enumerate(documents) for _ in document["tokens"]] == segments[row].tolist()
        assert all(document["text"] in known and document["excerpt"] in document["text"] for document in documents)


def test_the_cap_moves_weight_to_other_data_over_both_phases_and_says_so(lab):
    options = {"max_epochs": 2, "run_tokens": 10_000 * CONTEXT}
    first = lab.mix({"big": 1, "small": 1}, 8000, **options)
    second = lab.mix({"big": 1, "small": 1}, 2000, "midtrain", previous=first, **options)
    for mixture, epochs in ((first, 1.6), (second, 2)):
        big, small = lab.account(mixture)["weights"]
        assert small["total_epochs"] == pytest.approx(epochs, abs=0.01)
        assert (small["capped"], big["capped"]) == (True, False)
        assert small["realised"] < small["requested"] == 0.5 < big["realised"]
        (warning,) = lab.account(mixture)["warnings"]
        assert warning.startswith("'small' gets 0.")


def test_data_that_is_repeated_often_without_a_stated_cap_gets_a_warning(lab, capfd):
    account = lab.account(lab.mix({"big": 1, "small": 9}, 100_000))
    (warning,) = account["warnings"]
    assert warning in "".join(capfd.readouterr())
    small = account["weights"][1]
    assert f"'small' has {small['available']:,} tokens, and is repeated {small['total_epochs']:.1f} times" in warning
    assert not lab.account(lab.mix({"big": 1, "small": 9}, 100_000, max_epochs=1000))["warnings"]
    assert not lab.account(lab.mix({"big": 1, "small": 1}))["warnings"]


def test_too_little_data_for_the_cap_is_refused(lab):
    with pytest.raises(MarinError, match="Add data, or multiply `max_epochs` by"):
        lab.account(lab.mix({"small": 1}, 100_000, max_epochs=2))


def test_a_tiny_weight_is_honoured_or_refused_while_declaring(lab):
    weights, hero = {"big": 1 - 1e-6, "small": 1e-6}, 18_750_000_000_000 // CONTEXT
    assert lab.account(lab.mix(weights, hero))["weights"][1]["realised"] == pytest.approx(1e-6, rel=1e-5)
    with pytest.raises(MarinError, match="'small' has 1e-06 of the pretrain mixture"):
        lab.mix(weights, hero, shortest=1_000_000)


def test_pretraining_depends_on_nothing_that_only_midtraining_uses(lab):
    def graph(corpus):
        mixture = mix("mix", corpus, tokens=1000, context=CONTEXT)
        pending, found = [mixture.plan, *mixture.sources.values(), *corpus.eval.values()], {}
        while pending:
            if (step := pending.pop().step) and step.name not in found:
                found[step.name] = repr(step.config)
                pending += encode_config(step.config).inputs.values()
        return found

    math = write_source(lab.folder, "math", prose(3, 30), midtrain_only=True)
    changed = lab.corpus(
        sources={"math": math, **lab.spec.sources},
        mixture={"midtrain": {"math": 1, "big": 1}},
        extra_eval={"news": write_source(lab.folder, "news", prose(4, 3))},
    )
    assert graph(changed) == graph(lab.corpus())
    assert set(changed.extra_eval) == {"math", "news"}
    account = lab.account(mix("mix/midtrain", changed, "midtrain", tokens=1600, context=CONTEXT))
    assert [row["tokens"] for row in account["sources"]] == [800, 800]


@pytest.mark.slow
def test_levanter_gets_the_sequences_as_examples(lab):
    from marin.data.mixing.dataset import open_training_data

    dataset = open_training_data([(0, lab.open(lab.mix({"all": 1})), CONTEXT)], seed=0)
    (example,) = asyncio.run(dataset.get_batch([10**12]))
    tokens, segments = lab.sequences((0, {"all": 1})).read([10**12])
    assert (example["tokens"].tolist(), example["segments"].tolist()) == (tokens[0].tolist(), segments[0].tolist())
    assert example["tokens"].dtype == example["segments"].dtype == np.int32
    assert not dataset.is_finite()


def test_keys_are_refused_exactly_when_two_select_the_same_pool():
    rng, refusals = random.Random(0), 0

    def pools_of(source, topics, levels):
        return set(itertools.product([source] if source else "abc", topics or range(1, 7), levels or range(1, 6)))

    def some(count):
        first = rng.randint(1, count)
        return rng.choice([None, range(first, first + 1), range(first, rng.randint(first, count) + 1)])

    def key_of(source, topics, levels):
        ranges = [f"{name}={r[0]}-{r[-1]}" for name, r in (("topic", topics), ("quality", levels)) if r]
        return " ".join([source or "all", *ranges])

    for _ in range(500):
        chosen = [(rng.choice(["a", "b", "c", None]), some(6), some(5)) for _ in range(rng.randint(2, 5))]
        selected = {key_of(*each): pools_of(*each) for each in chosen}
        if sum(map(len, selected.values())) == len(set().union(*selected.values())):
            check_weights(dict.fromkeys(selected, 1), "abc")
            continue
        with pytest.raises(MarinError, match="select some of the same data") as refusal:
            check_weights(dict.fromkeys(selected, 1), "abc")
        first, second = re.findall(r"'(.*?)'", str(refusal.value))
        assert selected[first] & selected[second]
        refusals += 1
    assert 100 < refusals < 450

"""Try changes to the data on the ladder, and learn what each is worth in compute.

python experiments/data_ablation.py                                  # every variant, on every rung, with 2 seeds
python experiments/data_ablation.py --variants filtered --rungs 2    # a first look at one of them

Give it the flags that hero_535b.py was given. The baseline's first seed is then that script's own ladder, and each
variant runs only the data steps in which it differs. All keep out the baseline's held-out text, and are scored on it.
"""

import dataclasses
import zlib
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import ablation
import hero_535b
from ablation import summarise

from marin import ExecutorStep, executor_main
from marin.data import Corpus, Source, composition, prepare
from marin.executor import Action


def unless_repetitive(record: dict[str, Any]) -> str | None:
    """Leave out a document in which over 30% of the lines repeat an earlier one."""
    lines = [line for line in map(str.strip, record["text"].splitlines()) if line]
    return record["text"] if len(set(lines)) >= 0.7 * len(lines) else None


def variety(texts: list[str]) -> list[float]:
    """A classifier of quality: how badly a document's start compresses."""
    starts = [text[:2000].encode() for text in texts]
    return [len(zlib.compress(start)) / len(start) for start in starts]


def filtered(corpus: Corpus) -> dict[str, Any]:
    """Each source again, from the documents that the baseline has read, so that nothing is fetched twice."""
    sources = {
        name: Source(
            corpus.read[name],
            transform=unless_repetitive,
            score_field="score" if getattr(origin, "score_field", None) else None,
            midtrain_only=origin.midtrain_only,
            curate=origin.curate,
            special_tokens=getattr(origin, "special_tokens", False),
            max_document_megabytes=256,
        )
        for name, origin in corpus.spec.sources.items()
    }
    return dict(sources=sources)


# Add your own: from the baseline's corpus, the fields of its `DataSpec` to change.
VARIANTS: dict[str, Callable[[Corpus], dict[str, Any]]] = {
    "no_dedup": lambda corpus: dict(deduplicate=False),
    "filtered": filtered,
    "classifier": lambda corpus: dict(classifier=variety),
    "vocabulary": lambda corpus: dict(
        vocab_size=corpus.vocab_size * 3 // 4, tokenizer=None, bos_token=None, eos_token=None
    ),
}


@dataclass(frozen=True)
class Options(ablation.Options):
    variants: list[str] = field(default_factory=lambda: list(VARIANTS))


def build(options: Options) -> list[ExecutorStep] | Action:
    voyage = ablation.begin(options, VARIANTS)
    name, baseline = f"{voyage.scale}/data_ablation", voyage.corpus
    ladders = {"baseline": voyage.ladders(options.seeds)}
    counts = [composition(f"{voyage.scale}/composition", baseline)]
    for variant in dict.fromkeys(options.variants):
        changes = VARIANTS[variant](baseline)
        # A variant keeps the baseline's tokenizer unless that is what it changes.
        tokenizer = None if changes.keys() & {"tokenizer", "vocab_size"} else baseline.tokenizer
        spec = dataclasses.replace(baseline.spec, **changes)
        corpus = prepare(
            spec,
            name=variant,
            eval_from=baseline,
            tokenizer=tokenizer,
            vocab_size=baseline.vocab_size,
            topics=baseline.topic_count,
        )
        design = voyage.design.changed(vocab_size=corpus.vocab_size)
        pretraining, midtraining = hero_535b.mixtures(f"{name}/{variant}", corpus, design)
        other = dataclasses.replace(
            voyage, corpus=corpus, design=design, pretraining=pretraining, midtraining=midtraining
        )
        ladders[variant] = other.ladders(options.seeds, f"{name}/{variant}")
        counts.append(composition(f"{name}/{variant}/composition", corpus))

    return hero_535b.unless_preflight([*counts, ablation.compared(name, ladders, voyage, options.rungs)], options)


if __name__ == "__main__":
    executor_main(build, summary=summarise)

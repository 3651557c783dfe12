"""How much of what is planted curation finds, and how much else it removes, on the installed packages' real text.

python benchmarks/curation.py
"""

import itertools
import json
import random
import re
import tempfile
from pathlib import Path

from marin import run_steps
from marin.data import DataSpec, Source, prepare
from marin.data.reading.installed_text import installed_documents
from marin.data.stored.documents import read_batches
from marin.data.stored.shards import list_shards

PLANTED = 500


def ngrams(text: str, n: int) -> set[tuple[str, ...]]:
    words = re.findall(r"[^\W_]+", text.lower())
    return {tuple(words[i : i + n]) for i in range(len(words) - n + 1)}


def unrelated_documents(rng: random.Random) -> list[str]:
    """Real text has real duplicates. Leaving out those, by an exact count, makes any other removal a false one."""
    texts = [
        text.decode() for d in ("manuals", "docstrings", "code", "headers") for text in installed_documents(d, 8e6)
    ]
    rng.shuffle(texts)
    seen: set[int] = set()
    unrelated = []
    for text in texts:
        passages = set(map(hash, ngrams(text, 13)))
        if len(passages) >= 50 and seen.isdisjoint(passages):
            seen |= passages
            unrelated.append(text)
    return unrelated


def edited(text: str, share: float, rng: random.Random) -> str:
    pieces = re.split(r"([^\W_]+)", text)
    words = range(1, len(pieces), 2)
    for place in rng.sample(words, max(1, round(share * len(words)))):
        pieces[place] = f"edit{rng.randrange(10**6)}"
    return "".join(pieces)


def quoting(text: str, source: str, length: int, separator: str, rng: random.Random) -> str:
    words = list(re.finditer(r"[^\W_]+", source))
    first, middle = rng.randrange(len(words) - length), text.find(" ", len(text) // 2)
    passage = " ".join(source[words[first].start() : words[first + length - 1].end()].split())
    return separator.join([text[:middle], passage, text[middle:]])


def kept_documents(texts: list[str], evaluation: list[str], folder: Path) -> set[str]:
    sources = {}
    for name, documents in (("text", texts), ("test", evaluation)):
        (folder / f"{name}.json").write_text(json.dumps(documents))
        sources[name] = {name: Source(str(folder / f"{name}.json"))}
    step = prepare(DataSpec(sources["text"], eval=sources["test"])).curated["text"].step
    shards = list_shards(run_steps([step], prefix=str(folder / "store"))[step])
    return {text.decode() for shard in shards for batch in read_batches(shard) for text in batch.texts}


def main() -> None:
    rng = random.Random(0)
    texts = unrelated_documents(rng)
    evaluation, carriers, clean = texts[:PLANTED], texts[PLANTED : 3 * PLANTED], texts[3 * PLANTED :]
    originals = iter(clean)
    planted = {
        f"copy with {share:.0%} of its words replaced": [edited(next(originals), share, rng) for _ in range(PLANTED)]
        for share in (0.01, 0.03, 0.05, 0.1)
    }
    planted["copy without its last fifth"] = [(t := next(originals))[: len(t) * 4 // 5] for _ in range(PLANTED)]
    halves = zip(itertools.islice(originals, PLANTED), itertools.islice(originals, PLANTED), strict=True)
    planted["halves of two documents (not a copy)"] = [a[: len(a) // 2] + b[len(b) // 2 :] for a, b in halves]
    for label, length, separator, hosts in (
        ("15 evaluation words as a paragraph", 15, "\n\n", carriers[:PLANTED]),
        ("30 evaluation words within a paragraph", 30, " ", carriers[PLANTED:]),
    ):
        planted[label] = [quoting(a, b, length, separator, rng) for a, b in zip(hosts, evaluation, strict=True)]

    with tempfile.TemporaryDirectory(prefix="marin-curation-") as folder:
        kept = kept_documents(clean + [text for group in planted.values() for text in group], evaluation, Path(folder))
    for label, group in {**planted, "unrelated document": clean}.items():
        print(f"{label:40}{len(group):7,}  removed {sum(text not in kept for text in group) / len(group):.1%}")


if __name__ == "__main__":
    main()

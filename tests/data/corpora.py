"""Small made-up corpora, and short ways to run the data steps on them."""

import io
import json
import random

import pyarrow as pa
import pyarrow.parquet as pq

from marin import run_steps
from marin.data import Source, read
from marin.data.stored.documents import read_batches
from marin.data.stored.shards import list_shards

SYLLABLES = [consonant + vowel for consonant in "bdfgklmnprstvz" for vowel in "aeiou"]


def vocabulary(seed):
    rng = random.Random(f"vocabulary {seed}")
    return ["".join(rng.choices(SYLLABLES, k=rng.randint(2, 4))) for _ in range(400)]


def prose(seed, count, words=(60, 200), language=None):
    """Unrelated documents. As in real text, a few words are much more frequent than the rest."""
    rng, known = random.Random(seed), vocabulary(seed if language is None else language)
    weights = [1 / (rank + 3) for rank in range(len(known))]
    return [" ".join(rng.choices(known, weights, k=rng.randint(*words))) + "." for _ in range(count)]


def json_lines(texts):
    return "".join(json.dumps({"text": text}, ensure_ascii=False) + "\n" for text in texts)


def write_source(folder, name, texts, **settings):
    (folder / f"{name}.jsonl").write_text(json_lines(texts), "utf-8")
    return Source(str(folder / f"{name}.jsonl"), **settings)


def build(folder, *inputs):
    """Run what the inputs need, and give a function from an input to its resolved form."""
    outcome = run_steps(list(dict.fromkeys(i.step for i in inputs)), prefix=str(folder / "store"), backend="inline")
    return lambda declared: outcome[declared.step] / declared.subpath


def read_source(folder, url, shard_megabytes=32.0, **settings):
    step = read("data/source/read", Source(str(url), **settings), shard_megabytes=shard_megabytes)
    return build(folder, step.output)(step.output)


def texts_of(result):
    return [text.decode() for shard in list_shards(result) for batch in read_batches(shard) for text in batch.texts]


def read_file(folder, name, content, **settings):
    (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return read_source(folder, folder / name, **settings)


def as_parquet(records, **options):
    buffer = io.BytesIO()
    pq.write_table(pa.Table.from_pylist(records), buffer, **options)
    return buffer.getvalue()


def logs_in(folder):
    return "".join(log.read_text() for log in sorted((folder / "store").rglob("*.log")))

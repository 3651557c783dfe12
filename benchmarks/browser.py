"""How soon the browser shows a large file and a large experiment. docs/benchmarks.md gives the method.

python benchmarks/browser.py [--megabytes 2000] [--steps 1000]
"""

import argparse
import contextlib
import gzip
import io
import itertools
import json
import random
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import zstandard
from support.browsing import fetch, fresh_server, peak_bytes, seconds_for

from data_browser.viewers.rows import ROWS
from marin import Context, ExecutorStep, Input, run_steps
from marin.basics.formatting import table
from marin.executor import Store

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
from tests.browser.chromium import find_chromium, launched

BLOCK_DOCUMENTS = 2000
DOCUMENT_WORDS = 600
ROW_GROUP_BLOCKS = 32  # about 250 MB of text


@dataclass(frozen=True)
class FileConfig:
    name: str
    megabytes: float


@dataclass(frozen=True)
class LinkConfig:
    inputs: list[Input]


def documents() -> list[str]:
    rng = np.random.default_rng(0)
    words = np.array(["".join(map(chr, rng.integers(97, 123, rng.integers(2, 10)))) for _ in range(20_000)])
    return [" ".join(row) for row in rng.choice(words, (BLOCK_DOCUMENTS, DOCUMENT_WORDS))]


def write_large_file(config: FileConfig, ctx: Context) -> None:
    """One block of text over and over, so that 2 GB take seconds."""
    texts, size = documents(), config.megabytes * 1e6
    with (ctx.output / config.name).open("wb") as file:
        if config.name.endswith(".parquet"):
            block = pa.table({"id": range(len(texts)), "text": texts})
            blocks = min(ROW_GROUP_BLOCKS, int(size // block.nbytes) + 1)
            with pq.ParquetWriter(file, block.schema, compression="snappy", use_dictionary=False) as writer:
                while file.tell() < size:
                    writer.write_table(pa.concat_tables([block] * blocks))
        else:
            lines = "".join(json.dumps({"id": index, "text": text}) + "\n" for index, text in enumerate(texts)).encode()
            member = gzip.compress(lines, 1) if config.name.endswith(".gz") else zstandard.compress(lines)
            while file.tell() < size:
                file.write(member)


def write_link(config: LinkConfig, ctx: Context) -> None:
    (ctx.output / "out.txt").write_text(ctx.name)


def read_directly(path: Path) -> object:
    """The same rows through the format's own library, with no server and no page."""
    if path.suffix == ".parquet":
        return next(pq.ParquetFile(path).iter_batches(ROWS)).to_pylist()
    with gzip.open(path, "rt") if path.suffix == ".gz" else zstandard.open(path, "rt") as lines:
        return [json.loads(line) for line in itertools.islice(lines, ROWS)]


def row(what: str, seconds: float, memory: int, peer: str, peer_seconds: float) -> list[str]:
    return [what, peer, f"{seconds:.3f}", f"{memory / 1e6:.0f}", f"{peer_seconds:.3f}", f"{seconds / peer_seconds:.2f}"]


def large_file(prefix: str, name: str, megabytes: float) -> list[str]:
    step = ExecutorStep("large", write_large_file, FileConfig(name, megabytes))
    with contextlib.redirect_stdout(io.StringIO()):
        path = Path(run_steps([step], prefix=prefix)[step].path / name)
    with fresh_server(prefix) as (url, pid):
        began = time.perf_counter()
        page = fetch(f"{url}files?path={path.relative_to(Store(prefix).prefix)}")
        seconds, memory = time.perf_counter() - began, peak_bytes(pid)
    if page.count('<td class="text">') != ROWS:
        raise SystemExit(f"The page of {name} does not have {ROWS} rows.")
    what = f"{name}, {path.stat().st_size / 1e6:,.0f} MB"
    return row(what, seconds, memory, "the library alone", seconds_for(read_directly, path))


def large_experiment(prefix: str, count: int) -> list[str]:
    rng, steps = random.Random(0), []
    for index in range(count):
        inputs = rng.sample(steps[-100:], min(index, 2))
        name = f"group{index // 100}/step{index}"
        steps.append(ExecutorStep(name, write_link, LinkConfig([step.output for step in inputs])))
    with contextlib.redirect_stdout(io.StringIO()):
        run_steps(steps, prefix=prefix)
    if not (executable := find_chromium()):
        raise SystemExit("Chromium is not on PATH. Install it, or set CHROMIUM to its path.")
    with launched(executable) as browser, fresh_server(prefix) as (url, pid):
        tab = browser.new_page()
        tab.goto(f"{url}static/icon.svg")
        began = time.perf_counter()
        tab.goto(f"{url}experiment?launch={Store(prefix).launches()[-1].id}")
        tab.evaluate("new Promise(painted => requestAnimationFrame(() => setTimeout(painted)))")
        seconds, memory = time.perf_counter() - began, peak_bytes(pid)
        if tab.locator(".graph [data-state=done]").count() != count:
            raise SystemExit(f"The graph does not show {count} finished steps.")
    listing = seconds_for(subprocess.check_output, [sys.executable, "-m", "marin", "ls", "--prefix", prefix])
    return row(f"{count:,} steps, painted", seconds, memory, "marin ls", listing)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--megabytes", type=float, default=2000, help="of each file, compressed")
    parser.add_argument("--steps", type=int, default=1000)
    options = parser.parse_args()
    rows = [["First page of", "Peer", "Seconds", "Server MB", "Peer's seconds", "Ratio"]]
    for name in ("text.jsonl.gz", "text.jsonl.zst", "text.parquet"):
        with tempfile.TemporaryDirectory() as prefix:
            rows.append(large_file(prefix, name, options.megabytes))
    with tempfile.TemporaryDirectory() as prefix:
        rows.append(large_experiment(prefix, options.steps))
    print(table(rows, right_aligned=range(2, 6)))


if __name__ == "__main__":
    main()

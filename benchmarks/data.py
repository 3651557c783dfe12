"""Reading, tokenizing and removing near-duplicates: Marin beside datatrove, on the same text and cores.

python benchmarks/data.py --megabytes 1000

datatrove runs in an environment of its own, which uv makes unless --peer_python names one.
"""

import argparse
import contextlib
import itertools
import json
import random
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import psutil
from tokenizers import Tokenizer, models, pre_tokenizers, trainers

from marin import run_steps
from marin.basics.machine import usable_cores
from marin.data import Source, read, read_stats, tokenize
from marin.data.curation.duplicates import find_duplicates
from marin.data.curation.step import curate, screen
from marin.data.reading.installed_text import installed_documents
from marin.data.tokens.tokenizer import existing_tokenizer

PEER_PACKAGES = ["datatrove==0.10.1", "tokenizers==0.22.2", "xxhash<4", "spacy", "orjson", "regex"]
PEER_SCRIPT = Path(__file__).parent / "peers/with_datatrove.py"
TASKS = {"tokenize": "read and tokenize", "deduplicate": "remove near-duplicates"}
CORES = usable_cores()
COPY_EVERY = 10


@dataclass(frozen=True)
class Measurement:
    megabytes: float
    seconds: float
    peak_megabytes: float  # of the largest single process
    count: int  # tokens written, or documents removed

    @property
    def speed(self) -> float:
        return self.megabytes / self.seconds


def documents(lines: list[str]) -> Iterator[str]:
    """Endless documents of random lines of real text. Every tenth is a recent one with 1% of its words changed."""
    rng = random.Random(0)
    while True:
        fresh = ["\n".join(rng.choices(lines, k=rng.randint(20, 120))) for _ in range(COPY_EVERY - 1)]
        words = rng.choice(fresh).split(" ")
        written = [place for place, word in enumerate(words) if word]
        for place in rng.sample(written, len(written) // 100 + 1):
            words[place] = f"edit{rng.randrange(10**6)}"
        yield from (*fresh, " ".join(words))


def write_corpus(file: Path, texts: Iterator[str], megabytes: float) -> int:
    """Gives the number of near-copies in the file."""
    file.parent.mkdir(exist_ok=True)
    copies = 0
    with file.open("wb") as stream:
        while stream.tell() < megabytes * 1e6:
            stream.writelines(json.dumps({"text": t}).encode() + b"\n" for t in itertools.islice(texts, COPY_EVERY))
            copies += 1
    return copies


def write_tokenizer(file: Path, lines: list[str]) -> None:
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=32_768, special_tokens=["<|endoftext|>"], initial_alphabet=alphabet, show_progress=False
    )
    tokenizer.train_from_iterator(lines[::4], trainer)
    file.parent.mkdir()
    tokenizer.save(str(file))


def run_marin(task: str, corpus: str, tokenizer: str, output: str) -> None:
    raw = read("data/text/read", Source(corpus)).output
    if task == "tokenize":
        step = tokenize("data/text/tokenize", raw, existing_tokenizer("data/tokenizer", tokenizer).output)
    else:
        duplicates = find_duplicates("data/duplicates", {"text": raw}).output
        step = curate(
            "data/text/curate", screen("data/text/screen", "text", raw, duplicates=duplicates, evaluation=None)
        )
    outcome = run_steps([step], prefix=output, backend="ray")
    before, after = read_stats(outcome["data/text/read"]), read_stats(outcome[step])
    print(after["tokens"] if task == "tokenize" else before["documents"] - after["documents"])


def measure(program: list[str], task: str, corpus: Path, tokenizer: Path) -> Measurement:
    """The whole command from an empty output folder, with starting Python, and for Marin starting Ray."""
    output, log, peak = corpus.with_name("output"), corpus.with_name("log"), 0
    start = time.perf_counter()
    with log.open("w") as errors:
        command = [*program, task, str(corpus), str(tokenizer), str(output)]
        process = psutil.Popen(command, stdout=subprocess.PIPE, stderr=errors, text=True)
        while process.poll() is None:
            with contextlib.suppress(psutil.Error):
                peak = max(peak, *(p.memory_info().rss for p in [process, *process.children(recursive=True)]))
            time.sleep(0.2)
    seconds = time.perf_counter() - start
    if process.returncode:
        sys.exit(f"{' '.join(command)} failed:\n{log.read_text()[-3000:]}")
    shutil.rmtree(output)
    megabytes = sum(file.stat().st_size for file in corpus.iterdir()) / 1e6
    return Measurement(megabytes, seconds, peak / 1e6, int(process.stdout.read().split()[-1]))


def peer_environment(folder: Path) -> str:
    python = folder / "bin/python"
    subprocess.run(["uv", "venv", "-q", "--python", sys.executable, str(folder)], check=True)
    subprocess.run(["uv", "pip", "install", "-q", "--python", str(python), *PEER_PACKAGES], check=True)
    return str(python)


def compare(options: argparse.Namespace, folder: Path) -> None:
    peer = [options.peer_python or peer_environment(folder / "environment"), str(PEER_SCRIPT), str(CORES)]
    marin = [sys.executable, __file__, "--run"]
    domains = ("manuals", "docstrings", "code", "headers")
    text = b"\n".join(document for domain in domains for document in installed_documents(domain, 8e6)).decode()
    lines = [line for line in dict.fromkeys(text.split("\n")) if line.strip()]
    tokenizer = folder / "tokenizer/tokenizer.json"
    write_tokenizer(tokenizer, lines)

    # Marin gets one file. datatrove's unit of work is a file, so it gets one for each core.
    texts, peer_share = documents(lines), options.peer_megabytes / CORES
    planted = {
        "peer": sum(write_corpus(folder / f"peer/{core}.jsonl", texts, peer_share) for core in range(CORES)),
        "idle": sum(write_corpus(folder / f"idle/{core}.jsonl", texts, 0.001) for core in range(CORES)),
        "tenth": write_corpus(folder / "tenth/text.jsonl", texts, options.megabytes / 10),
        "whole": write_corpus(folder / "whole/text.jsonl", texts, options.megabytes),
    }
    for task, title in TASKS.items():
        print(f"\n{title}, on {CORES} cores\n{'':10}{'MB':>7}{'seconds':>9}{'MB/s':>8}{'peak MB':>9}")
        runs = {}
        for corpus, label, program in (
            ("peer", "datatrove", peer),
            ("idle", "datatrove", peer),
            ("tenth", "Marin", marin),
            ("whole", "Marin", marin),
        ):
            run = runs[corpus] = measure(program, task, folder / corpus, tokenizer)
            result = (
                f"{run.count:,} tokens" if task == "tokenize" else f"removed {run.count:,}, planted {planted[corpus]:,}"
            )
            figures = f"{run.megabytes:7.0f}{run.seconds:9.1f}{run.speed:8.2f}{run.peak_megabytes:9.0f}"
            print(f"{label:10}{figures}   {result}", flush=True)
        whole, tenth = runs["whole"], runs["tenth"]
        # datatrove gets less text, so its start would count for more than Marin's. It is left out, and Marin's is not.
        peer_speed = runs["peer"].megabytes / (runs["peer"].seconds - runs["idle"].seconds)
        print(
            f"{whole.speed / peer_speed:.1f} times datatrove's throughput after its start ({peer_speed:.2f} MB/s). "
            "Ten times the data took "
            f"{whole.seconds / tenth.seconds:.1f} times as long, and {whole.peak_megabytes / tenth.peak_megabytes:.2f} "
            "times the memory."
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--megabytes", type=float, default=1000, help="of JSON Lines for Marin")
    parser.add_argument("--peer_megabytes", type=float, default=40, help="of JSON Lines for datatrove")
    parser.add_argument("--peer_python", help=f"an interpreter that has {' '.join(PEER_PACKAGES)}")
    parser.add_argument("--run", nargs=4, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.run:
        run_marin(*options.run)
    else:
        with tempfile.TemporaryDirectory(prefix="marin-data-") as folder:
            compare(options, Path(folder))


if __name__ == "__main__":
    main()

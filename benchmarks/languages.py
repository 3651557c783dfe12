"""What curation finds, and what it wrongly removes, in each language of support/languages.yaml.

python benchmarks/languages.py

Each trial plants one page for each language, and runs the real steps. The passages take turns in each role.
"""

import contextlib
import io
import json
import tempfile
import unicodedata
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import pyarrow.parquet as pq
import regex
import yaml

from marin import run_steps
from marin.data import DataSpec, Source, prepare

LANGUAGES = yaml.safe_load((Path(__file__).parent / "support/languages.yaml").read_text("utf-8"))
COLUMNS = QUOTED, COPIED, UNRELATED = "Quotations removed", "Copies removed", "Others removed"


class Trial(NamedTuple):
    column: str
    page: str
    evaluation: str | None = None
    original: str | None = None  # a page that comes earlier in the same source


def respelled(text: str) -> str:
    """As another site might store it: decomposed, in capitals, with soft hyphens and with other punctuation."""
    text = regex.sub(r"\X{7}", lambda match: match[0] + "\xad", regex.sub(r"\p{P}", " … ", text))
    return unicodedata.normalize("NFD", text.upper())


def piece(text: str, start: float, end: float) -> str:
    characters = regex.findall(r"\X", text)
    return "".join(characters[round(start * len(characters)) : round(end * len(characters))])


def trials(language: str, turn: int) -> dict[str, Trial]:
    passages, digits = LANGUAGES[language]["passages"], LANGUAGES[language].get("digits", "0123456789")
    a, b, c, d = passages[turn:] + passages[:turn]
    test, whole = f"{a} {b}", f"{a} {b} {c} {d}"

    def bill(first: int) -> str:
        amounts = (str(first + 1111 * line).translate(str.maketrans("0123456789", digits)) for line in range(6))
        return "\n".join(f"{piece(a, 0, 0.1)} {amount}" for amount in amounts)

    return {
        "quoted as a paragraph": Trial(QUOTED, f"{c}\n\n{a}\n\n{d}", test),
        "quoted and respelled": Trial(QUOTED, f"{c}\n\n{respelled(a)}\n\n{d}", test),
        "quoted within a paragraph": Trial(QUOTED, f"{c} {d} {test} {d} {c}", test),
        "copied and respelled": Trial(COPIED, respelled(whole), original=whole),
        "copied with 2% cut out": Trial(COPIED, piece(whole, 0, 0.4) + piece(whole, 0.42, 1), original=whole),
        "copied without its last tenth": Trial(COPIED, piece(whole, 0, 0.9), original=whole),
        "unrelated": Trial(UNRELATED, f"{c}\n\n{d}", test),
        "a few words quoted as a paragraph": Trial(UNRELATED, f"{c}\n\n{piece(a, 0, 0.25)}\n\n{d}", test),
        "half a passage quoted within a paragraph": Trial(UNRELATED, f"{c} {piece(a, 0, 0.5)} {d}", test),
        "one passage in common": Trial(UNRELATED, f"{a} {c}", original=test),
        "other numbers": Trial(UNRELATED, bill(1200), original=bill(3456)),
    }


def removals(turn: int) -> Iterator[tuple[str, str, str, bool]]:
    """The language, the trial, its column, and whether its page was removed."""
    planned = {language: trials(language, turn) for language in LANGUAGES}
    for name in planned["English"]:
        chosen = {language: each[name] for language, each in planned.items()}
        pages = [text for trial in chosen.values() for text in (trial.original, trial.page) if text]
        kept = curated(["A page that stays.", *pages], [trial.evaluation or "None." for trial in chosen.values()])
        yield from ((language, name, trial.column, trial.page not in kept) for language, trial in chosen.items())


def curated(pages: list[str], evaluation: list[str]) -> set[str]:
    with tempfile.TemporaryDirectory(prefix="marin-languages-") as folder, contextlib.redirect_stdout(io.StringIO()):
        for name, texts in (("pages", pages), ("test", evaluation)):
            Path(folder, f"{name}.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
        spec = DataSpec({"pages": Source(f"{folder}/pages.jsonl")}, eval={"test": Source(f"{folder}/test.jsonl")})
        step = prepare(spec).curated["pages"].step
        files = run_steps([step], prefix=f"{folder}/store", backend="inline")[step].files
        tables = (pq.ParquetFile(str(file)).read() for file in files if file.suffix == ".parquet")
        return {text for table in tables for text in table["text"].to_pylist()}


def main() -> None:
    planted, removed, wrong = Counter(), Counter(), Counter()
    for turn in range(4):
        for language, name, column, is_removed in removals(turn):
            planted[language, column] += 1
            removed[language, column] += is_removed
            wrong[f"{language}, {name}"] += is_removed == (column == UNRELATED)
    print(f"| Language | {' | '.join(COLUMNS)} |\n" + "|---" * 4 + "|")
    for language in LANGUAGES:
        cells = (f"{removed[language, column]} of {planted[language, column]}" for column in COLUMNS)
        print(f"| {language} | {' | '.join(cells)} |")
    print("", *(f"Wrong {count} times: {trial}" for trial, count in wrong.items() if count), sep="\n")


if __name__ == "__main__":
    main()

"""The keys of a mixture: `web`, `quality=4-5`, `web topic=3 quality=5`, or `all`."""

import json
import math
import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

from marin import Input
from marin.basics.numeric import is_number
from marin.errors import MarinError

EVERYTHING = "all"
QUALITY_LEVELS = 5
MAX_WEIGHTS_BYTES = 20_000_000
_CONDITION = re.compile(r"(topic|quality)=(\d{1,6})(?:-(\d{1,6}))?")


@dataclass(frozen=True)
class Selector:
    """A set of cells. Topics and quality levels count from 1, and None stands for any."""

    source: str | None = None
    topics: range | None = None
    quality: range | None = None


def topic_and_quality(cell: int) -> tuple[int, int]:
    """A cell's topic and level as users count them, from 1."""
    return cell // QUALITY_LEVELS + 1, cell % QUALITY_LEVELS + 1


def parse_selector(text: str) -> Selector:
    sources, ranges = [], {}
    words = re.sub(r"\s*=\s*", "=", text).replace(",", " ").split()
    for word in words:
        condition = _CONDITION.fullmatch(word)
        if condition:
            ranges[condition[1]] = range(int(condition[2]), int(condition[3] or condition[2]) + 1)
        elif "=" not in word:
            sources.append(word)
    if not words or len(sources) > 1 or len(sources) + len(ranges) != len(words) or not all(ranges.values()):
        raise MarinError(
            f"Cannot read the mixture key {text!r}. Write a source's name, `topic=3`, `quality=4-5`, "
            "or several of these with spaces between them."
        )
    source = sources[0] if sources and sources[0] != EVERYTHING else None
    return Selector(source, ranges.get("topic"), ranges.get("quality"))


def read_weights(written: Input) -> dict[str, Any]:
    """The weights that a step wrote, unchecked: its only file, or else its `weights.json`."""
    files = written.files
    wanted = files if len(files) == 1 else [file for file in files if file == written.path / "weights.json"]
    example = 'a JSON object such as {"web": 3, "code quality=5": 1}'
    if not wanted:
        raise MarinError(
            f"{written.label} is to give a mixture's weights, but has {len(files)} files and no weights.json. "
            f"Write {example}, and name it as `step.output / FILE`."
        )
    with wanted[0].open("rb") as stream:
        content = stream.read(MAX_WEIGHTS_BYTES + 1)
    try:
        if len(content) > MAX_WEIGHTS_BYTES:
            raise ValueError(f"it is over {MAX_WEIGHTS_BYTES // 10**6} MB")
        if not isinstance(weights := json.loads(content, parse_int=float), dict):
            raise ValueError("it holds no object")
    except (ValueError, RecursionError) as error:
        raise MarinError(f"Cannot read the weights of {written.label}: {error}. Write {example}.") from None
    return weights


def check_weights(weights: Mapping[str, float], sources: Collection[str], topics: int | None = None) -> None:
    """Refuse weights that name unknown data, or the same data twice."""
    selectors = {key: parse_selector(key) for key in weights}
    for key, selector in selectors.items():
        weight = weights[key]
        if not is_number(weight) or not 0 <= weight < math.inf:
            raise MarinError(f"The weight of {key!r} is {repr(weight)[:60]}. Give a number that is 0 or more.")
        if selector.source and selector.source not in sources:
            raise MarinError(f"The mixture names {selector.source!r}, but its sources are: {', '.join(sources)}.")
        for label, chosen, count in (("quality", selector.quality, QUALITY_LEVELS), ("topic", selector.topics, topics)):
            if chosen and count and (chosen[0] < 1 or chosen[-1] > count):
                raise MarinError(f"The mixture key {key!r} is out of range: {label} runs from 1 to {count}.")
    if not any(weights.values()):
        raise MarinError("A mixture needs at least one weight above 0.")
    if clash := _overlapping_keys(selectors):
        first, second = (key for key in selectors if key in clash)
        raise MarinError(
            f"The mixture keys {first!r} and {second!r} select some of the same data, so neither weight would "
            "be its share. Narrow one of them, as in `web quality=1-4` and `web quality=5`."
        )


def _overlapping_keys(selectors: Mapping[str, Selector]) -> tuple[str, str] | None:
    """Two keys that select the same data, if there are any. A mixture may have a key for each of 60,000 pools.

    At each quality level the keys are taken in order of their first topic, so a key can clash only with the earlier
    key of its source that reaches furthest.
    """
    topics = {key: selector.topics or range(10**6) for key, selector in selectors.items()}
    ordered = sorted(selectors, key=lambda key: topics[key].start)
    for level in range(1, QUALITY_LEVELS + 1):
        furthest: dict[str | None, str] = {}  # by source; None is for keys without one, and EVERYTHING for any key
        for key in (key for key in ordered if level in (selectors[key].quality or [level])):
            source = selectors[key].source
            for rival in filter(None, map(furthest.get, (source, None) if source else (EVERYTHING,))):
                if topics[rival].stop > topics[key].start:
                    return rival, key
            furthest[source] = key
            furthest[EVERYTHING] = max(furthest.get(EVERYTHING, key), key, key=lambda name: topics[name].stop)
    return None

"""Whether a held-out text is kept out of a mixture, by the steps that declare both.

Within one corpus it always is. These questions arise where a run or a comparison draws on several.
"""

import functools
import sys
from collections.abc import Iterable, Mapping
from typing import Any

from marin import Input
from marin.data.curation.step import CurateConfig
from marin.data.mixing.mixture import Mixture
from marin.data.tokens.step import TokenizeSetsConfig
from marin.data.topics.cells import SortConfig
from marin.executor.planning.copies import CopiedStep, same_data


def curated_texts(mixtures: Iterable[Mixture]) -> list[Input]:
    """The curated documents that the mixtures draw on. Tokens that are not a corpus's have none."""
    sorted_from = (_config_of(cells) for mixture in mixtures for cells in mixture.sources.values())
    texts = (config.documents for config in sorted_from if isinstance(config, SortConfig))
    return list({text.label: text for text in texts if isinstance(_config_of(text), CurateConfig)}.values())


def is_of_named_corpus(data: Input) -> bool:
    return isinstance(data.step, CopiedStep)


def keeps_out(curated: Input, text: Input, *, passages: bool) -> bool:
    """Whether curation has removed the documents of `text`, and with `passages` also those that quote them."""
    screen = _config_of(_config_of(curated).removals)
    if screen.evaluation is None or (passages and not screen.decontaminate):
        return False
    return any(same_data(each, text) for each in _config_of(screen.evaluation).sets if each.subpath == text.subpath)


def warn_unless_kept_out(mixtures: Iterable[Mixture], eval_sets: Mapping[str, Input]) -> None:
    """Tell the user, before anything trains, if a run would be scored on another corpus's held-out text."""
    trained = curated_texts(mixtures)
    for tokens in eval_sets.values():
        if isinstance(config := _config_of(tokens), TokenizeSetsConfig) and (text := config.sets.get(tokens.subpath)):
            for each in (each for each in trained if is_of_named_corpus(each) or is_of_named_corpus(text)):
                if not keeps_out(each, text, passages=False):
                    _warn_once(each.label.rsplit("/", 2)[0], str(tokens.producer))


@functools.cache
def _warn_once(corpus: str, held_out: str) -> None:
    print(
        f"Warning: the corpus in {corpus}/ does not keep out the text of {held_out}, so a loss on it may be flattered. "
        "Declare the second corpus with `prepare(..., eval_from=first)`.",
        file=sys.stderr,
    )


def _config_of(data: Input) -> Any:
    return data.step.config if data.step else None

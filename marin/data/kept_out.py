"""Whether a held-out text is kept out of a mixture, by the steps that declare both.

Within one corpus it always is. These questions arise where a run or a comparison draws on several.
"""

import functools
import sys
from collections.abc import Iterable, Mapping
from typing import Any

from marin import Input
from marin.data.curation.halves import whole_of
from marin.data.curation.step import CurateConfig
from marin.data.mixing.mixture import Mixture
from marin.data.tasks.eval_sets import eval_set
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


def exposed_to(texts: Iterable[Input], curated: Iterable[Input], *, passages: bool) -> list[Input]:
    """Those of `curated` that may hold documents of `texts`, or with `passages` even a quotation of one."""
    wanted = tuple(map(whole_of, texts))

    @functools.cache  # hundreds of sources share one index
    def has_all(index: Input | None) -> bool:
        indexed = _config_of(index).sets if index else ()
        return all(any(same_data(each, text) for each in indexed if each.subpath == text.subpath) for text in wanted)

    screens = {each: _config_of(_config_of(each).removals) for each in curated}
    return [
        each
        for each, screen in screens.items()
        if not has_all(screen.evaluation) or (passages and not screen.decontaminate)
    ]


def warn_unless_kept_out(mixtures: Iterable[Mixture], eval_sets: Mapping[str, Input]) -> None:
    """Tell the user, before anything trains, if a run would be scored on another corpus's held-out text."""
    trained = curated_texts(mixtures)
    if not any(map(is_of_named_corpus, (*trained, *eval_sets.values()))):
        return
    held_out = [tokens for tokens in eval_sets.values() if isinstance(_config_of(tokens), TokenizeSetsConfig)]
    for each in exposed_to((eval_set("", tokens).data for tokens in held_out), trained, passages=False):
        _warn_once(each.label.rsplit("/", 2)[0], str(held_out[0].producer))


@functools.cache
def _warn_once(corpus: str, held_out: str) -> None:
    print(
        f"Warning: the corpus in {corpus}/ does not keep out the text of {held_out}, so a loss on it may be flattered. "
        "Declare the second corpus with `prepare(..., eval_from=first)`.",
        file=sys.stderr,
    )


def _config_of(data: Input) -> Any:
    return data.step.config if data.step else None

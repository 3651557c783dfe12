"""Keeping apart the two rules by which stored results have split text into words.

The first release went by each character's first byte, and today's rule is Unicode's. They agree on ASCII alone. An
index, a signature or a centroid that was made by one rule finds too little by the other, so a step that builds on such
a result follows its rule. The plan then lists both results as lacking the correction.
"""

from collections.abc import Callable

from marin import Context, Input
from marin.executor.planning.corrections import StoredResult, corrected

CORRECTION = "unicode-words"


def splits_words[F](affects: Callable[[StoredResult], bool] = lambda _: True) -> Callable[[F], F]:
    """Declare the correction on a step function whose result depends on words."""
    return corrected(CORRECTION, "words outside ASCII were not split by Unicode's rules", affects=affects)


def follows_unicode(ctx: Context, *made_earlier: Input | None) -> bool:
    """The `unicode` argument of `split_words` for this attempt, given the inputs that hold hashes of words."""
    return ctx.may_correct(CORRECTION, *filter(None, made_earlier))

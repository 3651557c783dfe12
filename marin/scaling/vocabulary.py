"""The warning that a vocabulary is too large for a ladder's rungs.

A narrow model with a large vocabulary is little more than its embedding and its output head. Its loss then says how
well those few dimensions hold a table of tokens, and little about what the layers of a larger model would learn.
"""

from collections.abc import Mapping

# The smallest rungs of the hero's own scales reach 87%. GPT-2's vocabulary takes those of the miniature to 99%.
MOST_HEAD_SHARE = 0.9


def head_share(vocab_size: int, width: int, flops_per_token: int) -> float:
    """The share of a model's training FLOPs that its output head takes."""
    return 6 * vocab_size * width / flops_per_token


def vocabulary_warning(shares: Mapping[str, float]) -> str | None:
    """What to tell the user, if anything, given each rung's `head_share`."""
    swamped = [f"{share:.1%} in {name}" for name, share in shares.items() if share > MOST_HEAD_SHARE]
    if not swamped:
        return None
    return (
        f"The vocabulary swamps the ladder: the output head's share of the FLOPs is {', '.join(swamped)}. "
        "Such rungs say little about a larger model. Use a smaller vocabulary, or wider rungs."
    )

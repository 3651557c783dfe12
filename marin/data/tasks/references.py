"""Checks that a generative task can be answered rightly at all, long before there is a model to score."""

from collections.abc import Callable, Sequence

from marin.data.tasks.answers import GSM8K, final_answer, final_number
from marin.data.tasks.generation import Judging, Writing
from marin.errors import MarinError


def check_references(
    items: Sequence[tuple[str, str, list[str]]],
    writing: Writing,
    judging: Judging,
    label: str,
    warn: Callable[[str], None],
) -> None:
    """Each item is its prompt, its solution and its right answers."""
    for number, (prompt, _, references) in enumerate(items, 1):
        if fault := _fault([final_answer(judging.extract, text) for text in references], judging):
            raise MarinError(f"{label}, item {number} ({prompt[-60:]!r}): {fault}.")
    for stop in writing.stop:
        if cut := sum(stop in solution.rstrip() for _, solution, _ in items):
            warn(
                f"The right answers of {cut:,} of {len(items):,} items hold the stop string {stop!r}, so a model that "
                "wrote them would be cut short. Set `stop` to what comes after an answer."
            )


def _fault(references: list[str], judging: Judging) -> str | None:
    """Why no answer could match under a built-in metric."""
    if callable(judging.metric):
        return None
    if not references:
        return "its answer is blank"
    shown = repr(references[0][-60:])
    if judging.metric in ("number", GSM8K):
        has_number = any(map(final_number, references))
        return None if has_number else f"its answer {shown} has no number. Choose another `metric`, such as exact"
    if all("#### " in text or "\\boxed{" in text for text in references):
        return (
            f"its answer {shown} is a worked solution, which no model would write word for word. To compare the "
            "results alone, set `metric: number` or `extract: boxed`"
        )
    return None

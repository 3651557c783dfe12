"""What the fit of a swarm found, as plain data and as text."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from marin.basics.formatting import LINE_CHARACTERS, plural, printable, short_count, table, wrapped


@dataclass(frozen=True)
class Validation:
    """How well losses were predicted by fits that had not seen their runs.

    `predicted` and `actual` have each run's loss, or None where the run has none. `error` is the mean absolute
    difference, and `spread` is what that would be if every run were given the mean loss.
    """

    rank_correlation: float
    error: float
    spread: float
    predicted: list[float | None]
    actual: list[float | None]


@dataclass(frozen=True)
class Prediction:
    """A mixture's shares, each set's predicted loss, and the objective's.

    `near_swarm` is false if the mixture is unlike those that were tried, so that its losses are a guess.
    """

    weights: dict[str, float]
    losses: dict[str, float]
    objective: float
    near_swarm: bool


@dataclass(frozen=True)
class SourceRange:
    """The least and the most of a source that any run had. `cap` is the most that the limit on epochs allows."""

    least: float
    most: float
    cap: float | None = None
    tokens: float | None = None


@dataclass(frozen=True, kw_only=True)
class MixtureFit:
    """The best mixture for `objective`, which has each set's share of it, and the grounds for that choice.

    `reference` is the mixture in proportion to the sources' sizes or, where those are unknown, the mean of the runs'.
    `worth[source][set]` is by how much the set's loss falls if that mixture gives the source one more percentage point.
    """

    best: Prediction
    reference: Prediction
    proportional: bool  # whether `reference` is
    objective: dict[str, float]
    runs: list[str]
    sources: dict[str, SourceRange]
    validation: Validation  # of the objective
    sets: dict[str, Validation]
    worth: dict[str, dict[str, float]]
    predictions: list[Prediction]
    notes: list[str]
    hero_tokens: float | None = None

    @property
    def reference_name(self) -> str:
        return "Proportional" if self.proportional else "Swarm's mean"

    @property
    def gain(self) -> str:
        """A sentence on what the best mixture is predicted to gain."""
        best, usual, error = self.best.objective, self.reference.objective, self.validation.error
        other = "proportional weights" if self.proportional else "the swarm's mean mixture"
        size = "less" if abs(usual - best) < error else "more"
        return (
            f"At the proxies' size, the best mixture is predicted to reach {best:.4f}, against {usual:.4f} for "
            f"{other}. The difference is {size} than the fit's usual error on a run, {error:.4f}."
        )

    def epochs(self, source: str) -> float | None:
        """How often the hero would read a source under the best mixture, if their sizes are known."""
        tokens = self.sources[source].tokens
        return self.best.weights[source] * self.hero_tokens / tokens if tokens and self.hero_tokens else None

    def table(self) -> str:
        """The whole fit as text for a terminal."""
        blocks = [
            f"Cross-validation on {plural(len(self.runs), 'run')}, and predicted losses\n{self._sets_table()}",
            *self._worth_tables(),
            f"The best mixture\n{self._weights_table()}",
            *self._candidate_tables(),
            "\n".join(map(wrapped, [self.gain, *(f"Note: {note}" for note in self.notes)])),
        ]
        return "\n\n".join(blocks)

    def _sets_table(self) -> str:
        def row(name: str, share: float, test: Validation, usual: float, best: float) -> list[str]:
            figures = (f"{figure:.4f}" for figure in (test.error, test.spread, usual, best))
            return [name, f"{share:.1%}", f"{test.rank_correlation:z.3f}", *figures]

        rows = [
            row(name, self.objective.get(name, 0), test, self.reference.losses[name], self.best.losses[name])
            for name, test in self.sets.items()
        ]
        rows.append(row("(objective)", 1, self.validation, self.reference.objective, self.best.objective))
        return _table([["Set", "Counts", "Rank correlation", "Error", "Spread", self.reference_name, "Best"], *rows])

    def _worth_tables(self) -> Iterator[str]:
        rows = [[source, *(f"{worth[name]:+z.4f}" for name in self.sets)] for source, worth in self.worth.items()]
        title = "Worth: the fall in each set's loss for one more percentage point of a source"
        return _wide_table(title, [["Source", *self.sets], *rows])

    def _weights_table(self) -> str:
        rows = [["Source", "Best", self.reference_name, "Tried", "Tokens", "Epochs", "Cap"]]
        for name in sorted(self.sources, key=lambda name: -self.best.weights[name]):
            source, epochs = self.sources[name], self.epochs(name)
            shares = (f"{each.weights[name]:.2%}" for each in (self.best, self.reference))
            size = "" if source.tokens is None else short_count(source.tokens)
            limits = ("" if epochs is None else f"{epochs:.2f}", "" if source.cap is None else f"{source.cap:.2%}")
            rows.append([name, *shares, f"{source.least:.1%} to {source.most:.1%}", size, *limits])
        return _table([*zip(*(column for column in zip(*rows, strict=True) if any(column[1:])), strict=True)])

    def _candidate_tables(self) -> Iterator[str]:
        rows = [
            [
                f"{number}{'' if each.near_swarm else ' (far)'}",
                *(f"{loss:.4f}" for loss in (each.objective, *each.losses.values())),
            ]
            for number, each in enumerate(self.predictions, 1)
        ]
        if rows:
            yield from _wide_table("Predicted losses", [["Candidate", "(objective)", *self.sets], *rows])


def _table(rows: Sequence[Sequence[str]]) -> str:
    return table([[printable(cell).replace("\n", " ") for cell in row] for row in rows], range(1, len(rows[0])))


def _wide_table(title: str, rows: list[list[str]]) -> Iterator[str]:
    """A table in as many pieces as a terminal needs. Each repeats the first column."""
    first, *widths = (max(map(len, column)) + 2 for column in zip(*rows, strict=True))
    room = max(LINE_CHARACTERS - first - max(widths) // 2, 1)
    ends = enumerate(itertools.accumulate(widths), 1)
    for piece, (_, group) in enumerate(itertools.groupby(ends, lambda end: end[1] // room)):
        columns = [0, *(column for column, _ in group)]
        yield f"{title}{' (continued)' * bool(piece)}\n{_table([[row[at] for at in columns] for row in rows])}"

"""What `rl` judges answers by: a function of the user's, or a comparison with the record's known answer."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from marin.basics.numeric import is_number
from marin.data.tasks.answers import final_number, same_number, same_text
from marin.errors import MarinError
from marin.posttrain.shapes import ANSWER, fields_of

type Reward = Callable[[dict[str, Any], str], float]

_KNOWN_ANSWER = ("answer", "ground_truth", *ANSWER)  # the usual fields. A worked `solution` counts only without these
_COMPARISONS = {"exact": same_text, "numeric": same_number}


@dataclass(frozen=True)
class Match:
    """A reward of 1 if the answer is the one in the record's `field`, or one of those that it lists, and else 0.

    "exact" compares the texts without the space around them, and "numeric" the values of their final numbers. Without
    `field`, the record's is the first of the usual names, such as `answer`.
    """

    kind: str
    field: str | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.kind, str) or self.kind not in _COMPARISONS:
            raise MarinError(f'There is no reward {self.kind!r}. Give "exact", "numeric" or a function of your own.')

    def __call__(self, record: Mapping[str, Any], answer: str) -> float:
        return float(any(_COMPARISONS[self.kind](answer, known) for known in self.known_answers(record)))

    def known_answers(self, record: Mapping[str, Any]) -> list[str]:
        """It raises for a record that has no answer to compare with."""
        fields, names = (fields_of(record), _KNOWN_ANSWER) if self.field is None else (record, (self.field,))
        name = next((name for name in names if fields.get(name) is not None), None)
        if name is None:
            raise MarinError(
                f"The record has no {names[0]!r} to compare answers with. Its fields are {', '.join(record)}. "
                f'Name the right one, as in reward=Match("{self.kind}", field="...").'
            )
        known = fields[name] if isinstance(fields[name], list) else [fields[name]]
        if not known or not all(isinstance(each, str | bool) or is_number(each) for each in known):
            raise MarinError(f"The record's {name!r} is not a text, a number or a list of them. Write your own reward.")
        texts = [text for text in map(str, known) if text.strip()]
        if not texts:  # as an empty cell gives. It would reward the model for saying nothing
            raise MarinError(f"The record's {name!r} is empty. Fill it in, or remove the record.")
        if self.kind == "numeric" and not any(map(final_number, texts)):
            raise MarinError(f'The record\'s {name!r} holds no number. Remove the record, or use reward="exact".')
        return texts

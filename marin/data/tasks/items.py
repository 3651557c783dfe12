"""One item of a task, whatever the shape of the record that it came from."""

import string
from dataclasses import dataclass, field
from typing import Any

LETTERS = string.ascii_uppercase

type Record = dict[str, Any]


class BadItemError(Exception):
    """A fault in one record. The reader puts "FILE, line N: " before the message."""


@dataclass(frozen=True)
class Item:
    """An item is shown as `lead + text + cue`, and answered as `gap + choice + ending`. A cloze item has one choice.

    `passage`, `text` and `choices` are the item's own words, which curation looks for in the training text. The rest is
    the wording around them. If there is an `ending`, it is the ending that is scored, once after each choice.
    """

    text: str
    choices: tuple[str, ...]
    answer: int = 0
    lead: str = ""
    cue: str = ""
    gap: str = " "
    ending: str = ""
    subject: str = ""
    passage: str = ""  # what the question is about. `lead` or `cue` holds it as it is shown
    heading: str = ""  # comes once, before any solved examples
    lettered: bool = False  # the cue lists the choices, and their letters are scored
    also_right: tuple[int, ...] = ()  # a few tasks accept several choices
    # Only an item of a generative task has these. Its one choice may be a worked solution, for examples to show.
    references: tuple[str, ...] = ()  # the answers that count as right, if they are not just the right choice
    record: str = field(default="", compare=False, repr=False)  # as JSON, for the user's metric
    # The choice that the record's answer names, for each way to read it. The reader of the files settles on one.
    readings: dict[str, int] = field(default_factory=dict, compare=False, repr=False)

    @property
    def asked(self) -> str:
        """The passage, if there is one, and the question."""
        return f"{self.passage}\n{self.text}" if self.passage else self.text

    @property
    def solved(self) -> str:
        """The item's own words with its right answer, and without the wording of a prompt."""
        gap = self.gap or (" " if self.record and self.cue else "")  # a generative item's cue may hold the space
        return self.asked + gap + self.choices[self.answer] + self.ending

    @property
    def menu(self) -> str:
        return menu_of(self.choices)


def menu_of(choices: tuple[str, ...]) -> str:
    """Each choice on a new line, after its letter."""
    return "".join(f"\n{letter}. {choice}" for letter, choice in zip(LETTERS, choices, strict=False))

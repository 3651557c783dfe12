"""Steps whose settings another step chooses.

A sweep is the usual case: its last step, the chooser, names the best value, and later steps use that value. Every
option is declared before anything runs, so all are validated, and the chosen one has the key that it would have had if
its settings were typed in.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from marin.errors import MarinError
from marin.executor.step import ExecutorStep
from marin.executor.store.content import Manifest

CHOICE_FILE = "choice.txt"  # in the chooser's output: an option's label, in UTF-8 and with nothing around it


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class ChosenStep(ExecutorStep):
    """Stands for whichever of `options` is chosen. It has no config, so no builder can copy the wrong option's."""

    chooser: ExecutorStep
    options: Mapping[str, ExecutorStep] = field(default_factory=dict)


def choose(chooser: ExecutorStep, options: Mapping[str, Iterable[ExecutorStep]]) -> list[ExecutorStep]:
    """Stand-ins for the steps of the option that `chooser` will name. Every option must use the same step names."""
    named = {label: {step.name: step for step in steps} for label, steps in options.items()}
    first, names = next(iter(named.items()))
    for label, steps in named.items():
        if odd := names.keys() ^ steps.keys():
            raise not_alike(chooser.name, f"{min(odd)} is declared for only one of {first} and {label}")
    return [
        ChosenStep(name, _never_called, chooser=chooser, options={label: steps[name] for label, steps in named.items()})
        for name in names
    ]


def not_alike(chooser: str, difference: str) -> MarinError:
    return MarinError(
        f"The options of {chooser} differ in more than their settings: {difference}. "
        "Declare the same steps, under the same names, for each option."
    )


def chosen_label(chooser: str, manifest: Manifest, labels: Iterable[str]) -> str:
    """The label that a chooser wrote, told from its file's recorded checksum: the file itself may have been deleted."""
    import google_crc32c

    labels = list(dict.fromkeys(labels))
    recorded = list(manifest.get(CHOICE_FILE, ()))
    matches = [label for label in labels if [len(label.encode()), google_crc32c.value(label.encode())] == recorded]
    if len(matches) != 1:
        raise MarinError(f"The {CHOICE_FILE} of {chooser} must name exactly one of its options: {', '.join(labels)}.")
    return matches[0]


def _never_called(config: None, ctx: object) -> None:
    raise AssertionError("a plan holds the options of a ChosenStep, not the step itself")

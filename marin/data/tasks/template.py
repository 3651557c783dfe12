"""A task that is worded by its user, in Jinja, as a task of lm-evaluation-harness is."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any

from marin.basics.text import without_lone_surrogates
from marin.data.tasks.fields import READINGS, answer_of, choices_of, fields_of, readings_of, shown, spelt
from marin.data.tasks.items import BadItemError, Item, Record
from marin.errors import MarinError
from marin.markers import added

INCOMPLETE = 'a `template` needs a `prompt` and an `answer`, as in {prompt: "{{ q }}", answer: a}.'
_SHORTEST_QUESTION = 12  # bytes. A shorter value in a prompt is taken for a letter or a label


@dataclass(frozen=True)
class Template:
    """How to ask a set that has no named shape. Each field of a record is a variable, and `record` is all of them.

    `prompt` is a Jinja template. `answer` is an expression, such as `label` or `label | int - 1`. `choices` is an
    expression that gives a list, or a list of templates. Without choices, the answer is the text to predict.

    In a generative task the answer may be a list of texts that are all right, and the user's own metric needs none.
    """

    prompt: str
    _: KW_ONLY
    answer: str | None = None
    choices: str | Sequence[str] | None = None
    answer_is: str | None = None  # index, letter or text. Left out, the task's answers must show which
    gap: str | None = None  # between the prompt and an answer. Left out, a space in the scripts that have one
    solution: str | None = added(None)  # an expression for what a generative task's examples show, if not the answer

    def __post_init__(self) -> None:
        listed = self.choices if isinstance(self.choices, list | tuple) else [self.choices or ""]
        optional = (text for text in (self.answer, self.gap, self.solution) if text is not None)
        if not all(isinstance(text, str) for text in (self.prompt, *optional, *listed)):
            raise MarinError("a template's settings are text, and `choices` may be a list. Put each in quotes.")
        if self.answer_is not in (None, *READINGS):
            raise MarinError(f"`answer_is` is {self.answer_is!r}, and must be one of: {', '.join(READINGS)}.")
        if self.answer_is and not self.choices:
            raise MarinError(
                "`answer_is` says how an answer names a choice. Give the template `choices`, or remove it."
            )
        if self.choices and (self.answer is None or self.solution):
            raise MarinError("a template with `choices` needs an `answer`, and takes no `solution`.")
        if listed is self.choices:
            object.__setattr__(self, "choices", tuple(listed))
        TemplateReader(self)  # refuses bad Jinja before anything runs

    @classmethod
    def of(cls, given: Any) -> "Template":
        """From the settings that a data file has."""
        if isinstance(given, cls):
            return given
        known = [field.name for field in dataclasses.fields(cls)]
        if not isinstance(given, Mapping) or given.get("prompt") is None:
            raise MarinError(INCOMPLETE)
        if unknown := [name for name in given if name not in known]:
            raise MarinError(f"the `template` has the unknown setting {unknown[0]!r}. It takes: {', '.join(known)}.")
        return cls(**given)


class TemplateReader:
    """Makes an item of each record that it is called with."""

    def __init__(self, template: Template, *, generative: bool = False) -> None:
        from jinja2 import StrictUndefined, meta
        from jinja2.sandbox import ImmutableSandboxedEnvironment

        self._template, self._generative = template, generative
        self._inserted: list[str] = []
        self._jinja = ImmutableSandboxedEnvironment(
            undefined=StrictUndefined, keep_trailing_newline=True, finalize=self._insert
        )
        self._prompt = self._compile("prompt", template.prompt)
        if not meta.find_undeclared_variables(self._jinja.parse(template.prompt)):
            raise MarinError("the template's `prompt` shows no field. Write one in double braces, as {{ question }}.")
        self._answer, self._solution = (
            self._compile(setting, "none" if given is None else given, is_expression=True)
            for setting, given in (("answer", template.answer), ("solution", template.solution))
        )
        self._choices: Callable[[Record], Any] | None = None
        if isinstance(template.choices, str):
            self._choices = self._compile("choices", template.choices, is_expression=True)
        elif template.choices:
            each = [self._compile("choices", choice) for choice in template.choices]
            self._choices = lambda record: [choice(record) for choice in each]

    def __call__(self, record: Record) -> Item:
        from marin.data.tasks.joining import gap_between

        self._inserted = []
        whole, inserted = (
            without_lone_surrogates(self._prompt(record)),
            list(map(without_lone_surrogates, self._inserted)),
        )
        if not (prompt := whole.rstrip()):
            raise BadItemError("its prompt is empty")
        name = self._template.answer or "answer"
        answer, references = {name: self._answer(record)}, tuple[str, ...]()
        if self._choices:
            given = self._choices(record)
            choices = choices_of(given, "choices")
            allowed = [self._template.answer_is] if self._template.answer_is else READINGS
            readings = readings_of(answer, name, given, allowed)
        elif self._generative:
            references, worked = _texts(answer, name) if self._template.answer else (), self._template.solution
            solution, *_ = _texts({worked: self._solution(record)}, worked) if worked else references or [""]
            # After a prompt that ends its line, the spaces at an answer's start may be the indentation of code.
            choices, readings = (solution.rstrip() if whole.endswith("\n") else solution.strip(),), {}
        elif target := without_lone_surrogates(spelt(answer_of(answer, name))):
            choices, readings = (target,), {}
        else:
            raise BadItemError("its answer is blank")
        gap = self._template.gap
        if gap is None:
            gap = "" if prompt != whole else gap_between(prompt, choices)

        # Curation looks for the item's own words, so tell the question and its passage from the wording around them.
        own = [text for text in map(str.strip, inserted) if text and text in prompt and text not in choices]
        question = next((text for text in reversed(own) if len(text.encode()) >= _SHORTEST_QUESTION), prompt)
        lead, _, cue = prompt.rpartition(question)
        passage = "\n".join(text for text in own if text in lead and len(text.encode()) >= _SHORTEST_QUESTION)
        item = Item(question, choices, lead=lead, cue=cue, passage=passage, readings=readings)
        if self._generative:  # the model writes on from the prompt's very last character
            references = tuple(text.strip() for text in references)
            return dataclasses.replace(item, cue=cue + whole[len(prompt) :], gap=gap, references=references)
        return dataclasses.replace(item, gap=whole[len(prompt) :] + gap)

    def _insert(self, value: Any) -> str:
        """Check a value that a template inserts. Jinja would show a null as "None", and a list as Python writes it."""
        if value is None or isinstance(value, list | dict) or callable(value):
            str(value)  # an undefined name counts as callable, and raises its own error here
            remedy = "`or ''`" if value is None else "`| join(' ')` or the name of a part"
            raise BadItemError(f"the template would show {shown(value)}. Put {remedy} after that field")
        self._inserted.append(str(value))
        return self._inserted[-1]

    def _compile(self, setting: str, source: str, *, is_expression: bool = False) -> Callable[[Record], Any]:
        from jinja2 import TemplateError, Undefined

        if is_expression and source.strip().startswith("{{"):
            source = source.strip().removeprefix("{{").removesuffix("}}")
        try:
            run = (
                self._jinja.compile_expression(source, False)
                if is_expression
                else self._jinja.from_string(source).render
            )
        except (TemplateError, RecursionError, SyntaxError) as error:
            raise MarinError(f"the template's `{setting}` is not valid Jinja: {str(error).rstrip('.')}.") from None

        def evaluate(record: Record) -> Any:
            try:
                value = run({"record": record, **record})
                for each in value if isinstance(value, list) else [value]:
                    if isinstance(each, Undefined):
                        str(each)  # raises, with the missing name
                return value
            except BadItemError:
                raise
            except Exception as error:  # the user's expression can raise anything
                raise BadItemError(
                    f"the template's `{setting}` fails on it ({error}). Its fields are: {fields_of(record)}"
                ) from None

        return evaluate


def _texts(values: Record, name: str) -> tuple[str, ...]:
    """A value that is one text or a list of them. Blank ones in a list are left out."""
    given = answer_of(values, name)
    texts = (spelt(each, strip=False) for each in (given if isinstance(given, list) else [given]))
    if found := tuple(without_lone_surrogates(text) for text in texts if text.strip()):
        return found
    raise BadItemError(f"its {name!r} is blank")

"""The steps from files of chats, preferences or prompts to one model's tokens. `read_examples` reads the result."""

from marin import Context, ExecutorStep, Input, MarinError
from marin.data.spec import Source
from marin.posttrain.datasets import Dataset
from marin.posttrain.reading import samples
from marin.posttrain.screening import evaluation_index
from marin.posttrain.tokenizing_config import SampleSource, TokenizeSamplesConfig
from marin.train.models import Model

_HELD_OUT = "held_out"


def tokenized(name: str, data: Dataset, model: Model, context: int | None, kind: type[Dataset] = Dataset) -> Input:
    """Declare the steps under `name`, for a model that is ready to chat.

    An example with a sequence of more than `context` tokens is left out and counted. `data` must be of this `kind`.
    """
    if not isinstance(data, kind):
        raise MarinError(f'{name} is {data!r}. Give the files as {kind.__name__}("{kind.__name__.lower()}.jsonl").')
    files = dict(data.sources)
    if isinstance(data.held_out, Source):
        if _HELD_OUT in files:
            raise MarinError(f"{name}: the files of `held_out` take the name {_HELD_OUT!r}. Rename that source.")
        files[_HELD_OUT] = data.held_out
    sources = tuple(
        SampleSource(
            key,
            samples(f"{name}/{key}/read", data.kind, each).output,
            weight=(data.weights or {}).get(key),
            max_bad_records=each.max_bad_records,
            is_held_out=key not in data.sources,
        )
        for key, each in sorted(files.items())
    )
    index = evaluation_index(f"{name}/decontaminate", data.decontaminate, model.weights)
    config = TokenizeSamplesConfig(
        kind=data.kind,
        sources=sources,
        tokenizer=model.tokenizer,
        context=context,
        held_out=0.0 if isinstance(data.held_out, Source) else data.held_out,
        evaluation=index.output if index else None,
        tasks=index.config.tasks if index else (),
    )
    return ExecutorStep(f"{name}/tokenize", tokenize_samples, config, version="1").output


def tokenize_samples(config: TokenizeSamplesConfig, ctx: Context) -> None:
    from marin.posttrain.encoding import write_examples

    write_examples(config, ctx)

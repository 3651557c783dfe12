"""The samples step: what a checkpoint writes after some prompts."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import asdict, dataclass

from marin import Context, ExecutorStep, Input, unhashed
from marin.basics.stored import read_stored, write_stored
from marin.data import read_tokenizer
from marin.data.tokens.settings import stop_ids
from marin.data.tokens.tokenizer import corrected_for_special_tokens, load_tokenizer
from marin.errors import MarinError
from marin.evaluate.config import Sample, Sampling
from marin.executor.upkeep.named import Prefix, Result, result_file
from marin.generate.requests import check_prompt
from marin.model.levanter.declared import AnyModel
from marin.train import Operation
from marin.train.config import SLOW_SECONDS
from marin.train.models import ModelLike, model_of

SAMPLES_FILE = "samples.json"
# An empty prompt starts a document, in whatever language and kind of text the corpus has.
DEFAULT_PROMPTS = ("", "", "", "The", "1.")
MOST_PROMPTS = 1000
_BRIEF_WORK = 2e10  # tokens read times parameters. Full passes do this much sooner than a cache is compiled


@dataclass(frozen=True)
class SampleConfig:
    model: AnyModel
    checkpoint: Input
    tokenizer: Input
    prompts: tuple[str, ...]
    sampling: Sampling
    operation: Operation = unhashed(Operation())


def sample(
    name: str,
    run: ModelLike,
    *,
    prompts: Sequence[str] | None = None,
    step: int | None = None,
    max_tokens: int = Sampling.max_tokens,
    temperature: float = Sampling.temperature,
    top_p: float = Sampling.top_p,
    top_k: int | None = None,
    seed: int = 0,
    stop: Sequence[str] = (),
) -> ExecutorStep:
    """A step that completes each prompt with a model, on the machines that it trained on.

    For a training step, `step` chooses the checkpoint, by default its last.
    """
    prompts = DEFAULT_PROMPTS if prompts is None else prompts
    if isinstance(prompts, str) or not 0 < len(prompts) <= MOST_PROMPTS:
        raise MarinError(f"{name}: give prompts as a list of 1 to {MOST_PROMPTS:,} texts.")
    for prompt in prompts:
        check_prompt(prompt)
    sampling = Sampling(max_tokens=max_tokens, temperature=temperature, top_p=top_p, top_k=top_k, seed=seed, stop=stop)
    model = model_of(run, step)
    operation = model.operation
    config = SampleConfig(model.shape, model.weights, model.tokenizer, tuple(prompts), sampling, operation)
    watchdog = operation.watchdog_seconds and operation.watchdog_seconds + SLOW_SECONDS
    return ExecutorStep(name, write_samples, config, resources=operation.resources, version="1", watchdog=watchdog)


@corrected_for_special_tokens(lambda config: [config.tokenizer])
def write_samples(config: SampleConfig, ctx: Context) -> None:
    from marin.generate.text_model import TextModel
    from marin.train.checkpoints.state import load_model
    from marin.train.core.devices import join_ranks, model_mesh
    from marin.train.sizing.start import sound_kernels

    tokenizer = load_tokenizer(config.tokenizer)
    markers = read_tokenizer(config.tokenizer)
    with join_ranks(config.operation, ctx), model_mesh(config.model, config.operation) as mesh:
        kernels = sound_kernels(config.model, config.operation.kernels, ctx)
        network = load_model(config.model, kernels, config.checkpoint.path, mesh)
        model = TextModel(
            network, mesh, tokenizer, markers.bos_id, markers.eos_id, end_ids=stop_ids(config.tokenizer.path)
        )
        requests = model.requests(config.prompts, **asdict(config.sampling))
        if long := sum(len(request.prompt) > model.context for request in requests):
            ctx.warn(f"{long} of the prompts exceed the context of {model.context} tokens. The model saw their ends.")
        most = config.sampling.max_tokens
        is_brief = len(requests) * most * model.context * config.model.total_params < _BRIEF_WORK
        sampler = model.sampler(cached=False) if is_brief else model.sampler_for(requests)
        completions = [sampler.submit(request) for request in requests]
        while sampler.step():
            ctx.progress(sum(most if each.finish else len(each.ids) for each in completions), most * len(requests))
    pairs = zip(config.prompts, completions, strict=True)
    samples = [Sample(prompt, completion.text, completion.finish == "end") for prompt, completion in pairs]
    if ctx.rank == 0:
        sampling = {name: value for name, value in asdict(config.sampling).items() if value != ()}
        write_stored(ctx.output / SAMPLES_FILE, {"sampling": sampling, "samples": [*map(asdict, samples)]})


def read_samples(result: Result, *, prefix: Prefix = None) -> list[Sample]:
    """The samples of a `sample` step, in the order of its prompts."""
    return [Sample(**row) for row in read_stored(result_file(result, SAMPLES_FILE, prefix))["samples"]]

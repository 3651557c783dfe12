"""Your own attention, feed-forward block and optimizer, each on the ladder's smallest rung, beside the recipe's.

python experiments/own_model.py --scale smoke
python experiments/own_model.py --scale full --preflight   # do they lower, and fit the cards?

Edit a class, and only the runs that use it train again. JAX is imported inside methods, so planning stays instant.
"""

import dataclasses
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Self

import hero_535b

from marin import ExecutorStep, Outcome, executor_main
from marin.evaluate import evaluate, read_scores
from marin.executor import Action
from marin.model import Layer, ModelConfig, Optimizer, Part, Weight
from marin.train import midtrain, pretrain


@dataclass(frozen=True)
class LatentAttention(Part):
    """Every head has its own keys and values, all made from one narrow vector. Every layer sees the whole document."""

    compression: int = 4  # the model's width over that vector's

    def weights(self, shape: ModelConfig) -> dict[str, Weight]:
        latent, heads = shape.width // self.compression, shape.heads * shape.head_size
        return {
            "query": Weight((shape.width, heads)),
            "compress": Weight((shape.width, latent)),
            "gain": Weight((latent,), group="adam", fill=1, active=0),
            "key": Weight((latent, heads)),
            "value": Weight((latent, heads)),
            "output": Weight((heads, shape.width)),
        }

    def forward_flops(self, shape: ModelConfig, index: int) -> float:
        latent, heads = shape.width // self.compression, shape.heads * shape.head_size
        matrices = 2 * shape.width * heads + latent * (shape.width + 2 * heads)
        return 2 * matrices + shape.heads * (4 * shape.head_size + 3) * shape.context  # scores as the recipe counts

    def __call__(self, weights: Mapping[str, Any], x: Any, layer: Layer) -> Any:
        def heads(source: Any, name: str) -> Any:
            return (source @ weights[name]).reshape(*x.shape[:2], layer.shape.heads, -1)

        latent = layer.normalize(x @ weights["compress"]) * weights["gain"].astype(x.dtype)
        queries = layer.rotate(layer.normalize(heads(x, "query")))
        keys = layer.rotate(layer.normalize(heads(latent, "key")))
        return layer.attend(queries, keys, heads(latent, "value")).reshape(*x.shape[:2], -1) @ weights["output"]


def squared_relu(x: Any) -> Any:
    import jax

    return jax.nn.relu(x) ** 2


@dataclass(frozen=True)
class SquaredRelu(Part):
    """Two matrices in place of a SwiGLU's three, with as many parameters as the dense baseline."""

    def weights(self, shape: ModelConfig) -> dict[str, Weight]:
        hidden = 3 * shape.dense_width // 2
        return {"up": Weight((shape.width, hidden)), "down": Weight((hidden, shape.width))}

    def forward_flops(self, shape: ModelConfig, index: int) -> float:
        return 2 * 3 * shape.width * shape.dense_width

    def __call__(self, weights: Mapping[str, Any], x: Any, layer: Layer) -> Any:
        return squared_relu(x @ weights["up"]) @ weights["down"]


@dataclass(frozen=True)
class Lion(Optimizer):
    """Every weight moves by the learning rate, in the direction of its momentum's sign (Chen and others, 2023)."""

    lr: float = 0.05  # at a width of 1
    weight_decay: float = 0.5

    def for_run(self, *, tokens: int, batch_tokens: int, width: int) -> Self:
        return dataclasses.replace(self, lr=self.lr / width**0.75)

    def build(self, schedule: Callable[[Any], Any], groups: dict[str, str]) -> Any:
        import optax

        decays = {name: group != "adam" for name, group in groups.items()}
        return optax.lion(schedule, weight_decay=self.weight_decay, mask=decays)


IDEAS: dict[str, dict[str, Any]] = {
    "attention": dict(attention=LatentAttention()),
    "feed_forward": dict(feed_forward=SquaredRelu()),
    "optimizer": dict(optimizer=Lion()),
}


def runs_of(ideas: dict[str, dict[str, Any]], voyage: hero_535b.Voyage) -> dict[str, ExecutorStep]:
    """The smallest rung, as the recipe has it and with each idea's changes to the design."""
    runs = {"recipe": voyage.rungs["rung1"]}  # the hero experiment's own step, so it trains once
    for idea, change in ideas.items():
        name, run = f"{voyage.scale}/own/{idea}", voyage.design.changed(**change).rung_runs[0]
        pretrained = pretrain(f"{name}/pretrain", run, voyage.pretraining, voyage.corpus.eval)
        runs[idea] = midtrain(f"{name}/midtrain", pretrained, voyage.midtraining)
    return runs


def build(options: hero_535b.Options) -> list[ExecutorStep] | Action:
    voyage = hero_535b.declare(options)
    runs = runs_of(IDEAS, voyage)
    # A step for each, so that an edit scores only the run that it changes.
    scores = [
        evaluate(f"{voyage.scale}/own/{idea}/evaluate", {idea: run}, voyage.corpus.eval) for idea, run in runs.items()
    ]
    return hero_535b.unless_preflight(scores, options)


def summarise(outcome: Outcome) -> None:
    for step in outcome.steps:
        if step.name.endswith("/evaluate"):
            for idea, scores in read_scores(outcome[step]).items():
                print(f"{idea:<14}loss {scores.loss:.4f}")
    print("One seed, at sizes and rates that differ. ablation.py says whether a difference is more than noise.")


if __name__ == "__main__":
    executor_main(build, summary=summarise)

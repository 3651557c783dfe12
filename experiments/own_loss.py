"""Your own router, objective and loss term, each on the ladder's smallest rung, beside the recipe's.

python experiments/own_loss.py --scale smoke
python experiments/own_loss.py --scale full --preflight   # do they compile, and fit the cards?

The recorded and the held-out loss are always the next token's cross-entropy, whatever a run minimises.
"""

import statistics
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import hero_535b
from own_model import SquaredRelu, runs_of, squared_relu

from marin import ExecutorStep, Outcome, executor_main
from marin.executor import Action
from marin.model import Head, Layer, Objective, Output, Router, Weight
from marin.train import read_run


@dataclass(frozen=True)
class TopK(Router):
    """The likeliest experts, with the balance loss of Fedus and others (2022) over each sequence."""

    balance: float = 0.01

    def __call__(self, weights: Mapping[str, Any], x: Any, scores: Any, layer: Layer) -> Output:
        import jax

        shape, chosen = layer.shape, layer.best_experts(scores)
        is_chosen = jax.nn.one_hot(chosen, shape.experts)  # [batch, position, choice, expert]
        gates = shape.routed_scale * jax.nn.softmax((is_chosen * scores[:, :, None]).sum(axis=-1))
        load, preference = is_chosen.mean(axis=(1, 2)), jax.nn.softmax(scores).mean(axis=1)
        unevenness = shape.experts * (load * preference).sum(axis=-1)  # 1 when the load is even
        return Output((chosen, gates), loss=self.balance * unevenness, figures={"unevenness": unevenness})


@dataclass(frozen=True)
class MultiToken(Objective):
    """Also predicts the token after the next, by one more small block and the same head (Gloeckle and others, 2024)."""

    share: float = 0.3

    def weights(self, shape: Any) -> dict[str, Weight]:
        return {"up": Weight((shape.width, 2 * shape.width)), "down": Weight((2 * shape.width, shape.width))}

    def forward_flops(self, shape: Any) -> float:
        return 2 * shape.width * (4 * shape.width + shape.vocab_size)

    def __call__(self, weights: Mapping[str, Any], states: Any, head: Head) -> Output:
        further = head.normalize(states + squared_relu(states @ weights["up"]) @ weights["down"])
        targets, counts = head.ahead(2)
        second = counts * head.loss(further, targets)
        return Output(head.next_token_loss + self.share * second, figures={"second_token": second})


@dataclass(frozen=True)
class SparseRelu(SquaredRelu):
    """A feed-forward block that pays for its activations, and reports the share of them that are not zero."""

    penalty: float = 0.1

    def __call__(self, weights: Mapping[str, Any], x: Any, layer: Layer) -> Output:
        hidden = squared_relu(x @ weights["up"])
        cost, active = (each.mean(axis=-1, dtype="float32") for each in (hidden, hidden > 0))
        return Output(hidden @ weights["down"], loss=self.penalty * cost, figures={"active": active})


IDEAS: dict[str, dict[str, Any]] = {
    "top_k": dict(router=TopK()),
    "multi_token": dict(objective=MultiToken()),
    "sparse": dict(feed_forward=SparseRelu()),
}


def build(options: hero_535b.Options) -> list[ExecutorStep] | Action:
    return hero_535b.unless_preflight([*runs_of(IDEAS, hero_535b.declare(options)).values()], options)


def summarise(outcome: Outcome) -> None:
    for step in outcome.steps:
        run = read_run(outcome[step])
        rows = [{"expert_imbalance": row.expert_imbalance, **row.figures} for row in run.metrics[-run.step // 10 :]]
        values = {name: [value for row in rows if (value := row[name]) is not None] for name in rows[0]}
        figures = ", ".join(f"{name} {statistics.fmean(each):.3g}" for name, each in values.items() if each)
        print(f"{step.name:<32} loss {run.final_loss:.4f}  {figures}")
    print("Figures are means over the last tenth of the updates. One seed: ablation.py says what is more than noise.")


if __name__ == "__main__":
    executor_main(build, summary=summarise)

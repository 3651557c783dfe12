"""`marin batch`: the text that a run trained on at one step."""

import argparse
from typing import TYPE_CHECKING, Any

from marin import Input
from marin.cli.common import add_command, open_store, plain, print_json
from marin.errors import MarinError
from marin.executor import Store

if TYPE_CHECKING:
    from marin.train.config import Leg


def add_parsers(subparsers: argparse._SubParsersAction) -> None:
    parser = add_command(subparsers, "batch", batch, lists=True)
    parser.add_argument("name", metavar="RUN", help="a run in the store, such as local/hero")
    parser.add_argument("step", metavar="STEP", type=int, help="the update, counted from 1 as in the metrics")
    parser.add_argument("--whole", action="store_true", help="print whole documents, not only what the batch held")
    parser.add_argument("--limit", type=int, metavar="N", help="only the first N sequences")


def batch(arguments: argparse.Namespace) -> int:
    """Print the documents of one step's batch, to see what lies behind a loss spike."""
    from marin.data.mixing.provenance import trace_sequences
    from marin.data.mixing.sequences import Sequences
    from marin.train.config import sequences_of
    from marin.train.runs import training_attempt

    store = open_store(arguments)
    record = training_attempt(store, arguments.name).start
    config = record.identity["config"]
    if not 1 <= arguments.step <= config["stop_step"]:
        raise MarinError(f"{arguments.name} has the steps 1 to {config['stop_step']}, and no step {arguments.step}.")
    if arguments.limit is not None and arguments.limit < 1:
        raise MarinError(f"--limit is {arguments.limit}. Make it 1 or more.")

    legs = tuple(_leg(store, leg, f"legs[{i}].mixture", record.inputs) for i, leg in enumerate(config["legs"]))
    phases = [(leg.sequence, leg.mixture, leg.context) for leg in legs]
    sequences = Sequences(phases, seed=config["seed"], share=config["data_share"])
    indices = sequences_of(legs, arguments.step)[: arguments.limit]
    traced = trace_sequences(sequences, indices, _tokenizer(store, record.inputs["legs[0].mixture.plan"]))
    if arguments.json:
        print_json({"run": arguments.name, "step": arguments.step, "sequences": list(traced)})
        return 0
    for row, sequence in enumerate(traced):
        for document in sequence["documents"]:
            print(f"--- row {row}: {sequence['source']}, topic {sequence['topic']}, quality {sequence['quality']}")
            for line in document["text" if arguments.whole else "excerpt"].split("\n"):
                print(f"    {plain(line.expandtabs(4))}")
    return 0


def _leg(store: Store, leg: dict[str, Any], path: str, inputs: dict[str, dict]) -> "Leg":
    """A leg of the recorded config, with the inputs that the run really had."""
    from marin.data import Mixture
    from marin.executor.config.encoding import child_path
    from marin.train.config import Leg

    names = leg["mixture"]["sources"]
    sources = {name: _stored(store, inputs[child_path(f"{path}.sources", name)]) for name in names}
    mixture = Mixture(_stored(store, inputs[f"{path}.plan"]), sources)
    return Leg(leg["kind"], leg["step"], leg["sequence"], leg["batch"], leg["context"], mixture)


def _tokenizer(store: Store, plan: dict) -> Input:
    return _stored(store, store.entry(plan["step"], plan["key"]).attempt(plan["attempt"]).start.inputs["tokenizer"])


def _stored(store: Store, reference: dict) -> Input:
    entry = store.entry(reference["step"], reference["key"])
    for attempt in (entry.attempt(reference["attempt"]), entry.result):  # as it was, or as it was rebuilt
        if attempt and not attempt.gone:
            found = store.resolve({**reference, "attempt": attempt.number})
            if found.digest == reference["digest"]:
                return found
    raise MarinError(f"The run's {entry.name} has been deleted. Run its experiment with --rerun {entry.name} first.")

"""`marin batch`: the text that a run trained on at one step."""

import argparse

from marin.cli.common import add_command, open_store, plain, print_json
from marin.errors import MarinError


def add_parsers(subparsers: argparse._SubParsersAction) -> None:
    parser = add_command(subparsers, "batch", batch, lists=True)
    parser.add_argument("name", metavar="RUN", help="a run in the store, such as local/hero")
    parser.add_argument("step", metavar="STEP", type=int, help="the update, counted from 1 as in the metrics")
    parser.add_argument("--whole", action="store_true", help="print whole documents, not only what the batch held")
    parser.add_argument("--limit", type=int, metavar="N", help="only the first N sequences")


def batch(arguments: argparse.Namespace) -> None:
    """Print the documents of one step's batch, to see what lies behind a loss spike."""
    from marin.data.mixing.provenance import trace_sequences
    from marin.data.mixing.sequences import Sequences
    from marin.train.config import sequences_of, shuffle_seed
    from marin.train.runs import training_record

    record = training_record(open_store(arguments), arguments.name)
    config = record.config
    if not 1 <= arguments.step <= config["stop_step"]:
        raise MarinError(f"{arguments.name} has the steps 1 to {config['stop_step']}, and no step {arguments.step}.")
    if arguments.limit is not None and arguments.limit < 1:
        raise MarinError(f"--limit is {arguments.limit}. Make it 1 or more.")

    legs = record.legs_with_data()
    phases = [(leg.sequence, leg.mixture, leg.context) for leg in legs]
    seed = shuffle_seed(config["seed"], config.get("phase", 0))
    sequences = Sequences(phases, seed=seed, share=config["data_share"])
    indices = sequences_of(legs, arguments.step)[: arguments.limit]
    traced = trace_sequences(sequences, indices, record.resolve(record.tokenizer))
    if arguments.json:
        print_json({"run": arguments.name, "step": arguments.step, "sequences": list(traced)})
        return
    for row, sequence in enumerate(traced):
        for document in sequence["documents"]:
            print(f"--- row {row}: {sequence['source']}, topic {sequence['topic']}, quality {sequence['quality']}")
            for line in document["text" if arguments.whole else "excerpt"].split("\n"):
                print(f"    {plain(line.expandtabs(4))}")

"""`marin batch`: the text that a run trained on at one step."""

from __future__ import annotations

import argparse
from typing import TYPE_CHECKING

from marin.cli.common import add_command, open_store, plain, print_json
from marin.errors import MarinError

if TYPE_CHECKING:
    from marin.train.records.run_records import RunRecord


def add_parsers(subparsers: argparse._SubParsersAction) -> None:
    parser = add_command(subparsers, "batch", batch, lists=True)
    parser.add_argument("name", metavar="RUN", help="a run in the store, such as local/hero")
    parser.add_argument("step", metavar="STEP", type=int, help="the update, counted from 1 as in the metrics")
    parser.add_argument("--whole", action="store_true", help="print whole documents, not only what the batch held")
    parser.add_argument("--limit", type=int, metavar="N", help="only the first N sequences")


def batch(arguments: argparse.Namespace) -> None:
    """Print the documents of one step's batch, to see what lies behind a loss spike.

    For `sft` and `dpo` it prints the conversations, and marks what was trained on and what was masked.
    """
    from marin.data.mixing.provenance import trace_sequences
    from marin.data.mixing.sequences import Sequences
    from marin.train.config import sequences_of, shuffle_seed
    from marin.train.records.runs import training_record

    record = training_record(open_store(arguments), arguments.name)
    config = record.config
    if not 1 <= arguments.step <= config["stop_step"]:
        raise MarinError(f"{arguments.name} has the steps 1 to {config['stop_step']}, and no step {arguments.step}.")
    if arguments.limit is not None and arguments.limit < 1:
        raise MarinError(f"--limit is {arguments.limit}. Make it 1 or more.")

    if record.method:
        return _tuning_batch(arguments, record)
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


def _tuning_batch(arguments: argparse.Namespace, record: RunRecord) -> None:
    from marin.posttrain.tracing import trace_rows
    from marin.train.records.run_records import FEED

    if record.config["method"]["kind"] == "rl":
        raise MarinError(
            f"{arguments.name} trained on its own answers, which cannot be drawn again. "
            f"`read_rollouts` gives a sample of them, from {FEED}/ in its result and in each checkpoint."
        )
    rows = list(trace_rows(record, arguments.step, arguments.limit))
    if arguments.json:
        print_json({"run": arguments.name, "step": arguments.step, "sequences": rows})
        return
    for number, row in enumerate(rows):
        for chat in row["conversations"]:
            place = ", ".join(chat[name] for name in ("answer", "source", "where") if name in chat)
            print(f"--- row {number}: {plain(place)}: {chat['trained_tokens']:,} of {chat['tokens']:,} tokens trained")
            for piece in chat["pieces"]:
                for line in piece["text"].removesuffix("\n").split("\n"):
                    print(f"{'trained' if piece['trained'] else 'masked':>9} | {plain(line.expandtabs(4))}")

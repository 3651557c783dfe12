"""SmolLM2-135M-Instruct through `sft` and `dpo`, and through TRL on the same batches. The chats are model-written.

MARIN_TEST_TORCH_PYTHON names a Python that has trl. `-s` shows the figures. They take some minutes, and about 6 GB.
"""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from marin import run_steps
from marin.evaluate import export
from marin.executor import Store
from marin.posttrain import Chats, Preferences, dpo, sft
from marin.posttrain.tracing import trace_rows
from marin.train import open_model, read_run
from marin.train.records.runs import training_record
from tests.data.tokens.chat_tokenizers import turns
from tests.train.tiny import UNTRACKED

pytestmark = pytest.mark.optional

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTION, ANSWER = "Who are you?", "I am the ship's parrot."
SYSTEM = {"role": "system", "content": "Be brief."}
CHATS = [
    {"messages": turns(QUESTION, ANSWER)},
    {"messages": [SYSTEM, *turns("Où est la mer ? 🌊", "À l'ouest.", "How far?", "  Two days,\n\nby sail.")]},
    {"messages": [SYSTEM, *turns("What is 12 + 30?", "42")]},
]
PAIRS = [
    {"prompt": [SYSTEM, *turns(*asked)], "chosen": turns("", good)[1:], "rejected": turns("", bad)[1:]}
    for asked, good, bad in [
        ([QUESTION], ANSWER, "I am an assistant, and here to help."),
        (["Name a knot.", "The bowline.", "Another?"], "The reef knot.", "No."),
    ]
]
COMPARED = 3  # updates


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    if "MARIN_TEST_TORCH_PYTHON" not in os.environ:
        pytest.skip("MARIN_TEST_TORCH_PYTHON is not set")
    folder = tmp_path_factory.mktemp("trl")
    for name, records in (("chats", CHATS), ("pairs", PAIRS)):
        (folder / f"{name}.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))
    return folder


def compare_with_trl(folder, kind, records, **request):
    """Checks the ids and the losses of the run `kind`, and gives what else the peer found."""
    metrics = read_run(kind, prefix=folder / "store").metrics[:COMPARED]
    record, batches, ids = training_record(Store(folder / "store"), kind), [], {}
    for metric in metrics:
        batches.append([])
        for chat in (chat for row in trace_rows(record, metric.step, None) for chat in row["conversations"]):
            index, side = int(re.search(r"line (\d+)", chat["where"])[1]) - 1, chat.get("answer", "chosen")
            ids[index, side] = [token for piece in chat["pieces"] for token in piece["ids"]]
            batches[-1] += [index] * (side == "chosen")
    request |= dict(model=MODEL, kind=kind, records=records, batches=batches, rates=[each.lr for each in metrics])
    command = [os.environ["MARIN_TEST_TORCH_PYTHON"], Path(__file__).with_name("with_trl.py")]
    theirs = json.loads(subprocess.check_output(command, input=json.dumps(request), text=True).splitlines()[-1])
    losses = [metric.loss for metric in metrics]
    print(f"\n{kind}: Marin {losses}, TRL {theirs['losses']}")
    assert [ids[key] for key in sorted(ids)] == theirs["ids"]
    assert losses == pytest.approx(theirs["losses"], abs=1e-3)
    assert losses[-1] < losses[0] - 0.05
    return theirs


def test_sft_has_trls_losses_and_its_export_chats(folder):
    chats = Chats(folder / "chats.jsonl", held_out=0)
    tuned = sft("sft", open_model("base", MODEL), chats, steps=8, batch=1, context=144, lr=1e-4, operation=UNTRACKED)
    exported = export("export", tuned)
    path = str(run_steps([exported], prefix=folder / "store", backend="inline")[exported].path)
    assert compare_with_trl(folder, "sft", CHATS, export=path, question=QUESTION)["reply"] == ANSWER
    command = [sys.executable, "-m", "marin", "chat", path, "--temperature", "0"]
    assert ANSWER in subprocess.check_output(command, input=QUESTION, text=True).splitlines()


def test_dpo_has_trls_losses(folder):
    pairs, base = Preferences(folder / "pairs.jsonl", held_out=0), open_model("base", MODEL)
    liked = dpo("dpo", base, pairs, steps=COMPARED, batch=2, lr=2e-6, beta=0.1, operation=UNTRACKED)
    run_steps([liked], prefix=folder / "store", backend="inline")
    compare_with_trl(folder, "dpo", PAIRS, beta=0.1)

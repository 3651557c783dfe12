"""Small stand-ins for the reader's own files, under the names that the manual gives them."""

import json

from tests.data.tokens.chat_tokenizers import turns, write_tokenizer
from tests.model.open_folders import write_model
from tests.scaling.mixtures.swarms import as_csv, simulated
from tests.train.tiny import write_data

RUNGS = {"small": (60e6, 1.2e9), "medium": (160e6, 3.2e9), "large": (480e6, 9.6e9)}


def write_samples(folder):
    write_data(folder)  # data.yaml, and its prose.jsonl and code.jsonl
    (folder / "web").mkdir()
    for name in ("wiki", "news", "math", "lambada", "web/first"):
        (folder / f"{name}.jsonl").write_text((folder / "prose.jsonl").read_text())
    item = {"question": "What forecasts?", "choices": {"text": ["a ladder", "a rung"], "label": ["A", "B"]}}
    (folder / "arc_easy.jsonl").write_text(json.dumps(item | {"answerKey": "A"}))
    write_tokenizer(write_model(folder / "instruct", "llama"))
    (folder / "chats.jsonl").write_text(json.dumps({"messages": turns("Hi!", "Ahoy!")}))
    (folder / "pairs.jsonl").write_text(json.dumps({"prompt": "Hi!", "chosen": "Ahoy!", "rejected": "Hello."}))
    (folder / "problems.jsonl").write_text(json.dumps({"prompt": "2+2=", "answer": "4"}))
    (folder / "notes.txt").write_text("the ladder forecasts the hero")

    def table(name, heading, rows):
        (folder / name).write_text("\n".join([heading, *(",".join(map(str, row)) for row in rows)]))

    rows = [(run, params, *point) for run, (params, tokens) in RUNGS.items() for point in _curve(params, tokens)]
    table("ladder.csv", "run,params,tokens,loss", rows)
    table("runs.csv", "Name,parameter_count,throughput/total_tokens,eval/loss", rows)
    wide = [(tokens, *(loss if other == run else "" for other in RUNGS)) for run, _, tokens, loss in rows]
    table("chart.csv", ",".join(["tokens", *(f"{run} - eval/loss" for run in RUNGS)]), wide)
    table("candidates.csv", "weight.web,weight.code", [(0.5, 0.5)])
    (folder / "swarm.csv").write_text(as_csv(simulated()))
    table("hero.csv", "tokens,loss", _curve(23e9, 18e12)[:8])


def _curve(params, tokens):
    seen = [round(tokens * twentieth / 20) for twentieth in range(1, 21)]
    return [(each, 1.69 + 406 / params**0.34 + 411 / each**0.28) for each in seen]

"""Prints what lm-evaluation-harness would ask a model, for the cases in a JSON file. It runs in the harness's Python.

The harness's tasks are its own. Only their download is replaced, by the case's records.
"""

import json
import sys
from pathlib import Path

import datasets
from lm_eval.tasks import TaskManager

manager = TaskManager()


def load(name, splits):
    datasets.load_dataset = lambda *_, **__: datasets.DatasetDict(splits)
    return manager.load([name])["tasks"][name]


def judged(task, request, texts):
    """The scores that these texts would get as the answer to a request, under each of the task's filters."""
    for text in texts:
        request.resps = [text]
        for each in task._filters:
            each.apply([request])
        found = request.filtered_resps
        yield {name: task.process_results(request.doc, [found[name]])["exact_match"] for name in found}


def asked(name, items, examples, shots, texts=()):
    items, examples = map(datasets.Dataset.from_list, (items, examples))
    splits = dict.fromkeys(("train", "dev", "validation", "test"), examples)
    config = load(name, splits).config
    task = load(name, splits | {config.test_split or config.validation_split: items})
    task.set_config("num_fewshot", shots)
    task.set_fewshot_seed(1234)  # as its command line does
    task.build_all_requests()
    for number in range(len(items)):
        requests = [request for request in task.instances if request.doc_id == number]
        if texts:
            yield {"request": requests[0].args, "scores": list(judged(task, requests[0], texts))}
            continue
        doc, places = requests[0].doc, range(len(requests))
        favouring = ([(-1.0 - (other != place), True) for other in places] for place in places)
        right = [place for place, results in enumerate(favouring) if task.process_results(doc, results)["acc"]]
        lengths = None if task.multiple_input or len(requests) == 1 else list(map(len, task.doc_to_choice(doc)))
        yield {"pairs": [request.args for request in requests], "right": right, "lengths": lengths}


print(json.dumps([list(asked(**case)) for case in json.loads(Path(sys.argv[1]).read_text())]))

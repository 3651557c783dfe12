"""TRL's side of benchmarks/tuning.py, for an interpreter that has trl. It prints each update's tokens and time."""

import json
import sys
import tempfile
import time
from typing import Any

import torch
from datasets import Dataset
from transformers import TrainerCallback
from trl import SFTConfig, SFTTrainer


def main(request: dict) -> None:
    updates = [{"tokens": 0, "trained": 0}]

    class Counting(SFTTrainer):
        def compute_loss(self, model: Any, inputs: dict, *arguments: Any, **options: Any) -> Any:
            mask = inputs.get("attention_mask")
            updates[-1]["tokens"] += inputs["input_ids"].numel() if mask is None else int(mask.sum())
            updates[-1]["trained"] += int((inputs["labels"][:, 1:] >= 0).sum())
            return super().compute_loss(model, inputs, *arguments, **options)

    class Clock(TrainerCallback):
        def on_step_end(self, *_: Any, **__: Any) -> None:
            updates[-1] |= {"at": time.perf_counter(), "cpu": time.process_time()}
            updates.append({"tokens": 0, "trained": 0})

    with tempfile.TemporaryDirectory() as folder:
        settings = SFTConfig(
            folder,
            use_cpu=True,
            save_strategy="no",
            report_to="none",
            disable_tqdm=True,
            model_init_kwargs={"dtype": torch.float32},
            **request["settings"],
        )
        chats = Dataset.from_json(request["chats"], cache_dir=folder)
        Counting(request["model"], settings, train_dataset=chats, callbacks=[Clock()]).train()
    print(json.dumps(updates[:-1]))


if __name__ == "__main__":
    main(json.loads(sys.argv[1]))

"""What transformers and TRL make of the batches that Marin trained on. It runs in a Python that has them."""

import json
import sys
import tempfile

import torch
from datasets import Dataset
from transformers import AutoTokenizer, pipeline
from trl import DPOConfig, DPOTrainer, SFTConfig, SFTTrainer
from trl.trainer.sft_trainer import common_prefix_length

request = json.load(sys.stdin)
tokenizer = AutoTokenizer.from_pretrained(request["model"])
settings = dict(use_cpu=True, bf16=False, report_to="none", model_init_kwargs={"dtype": torch.float32})


def ids_of(messages, **options):
    return tokenizer.apply_chat_template(messages, return_dict=False, **options)


def labelled(messages):
    """An answer is what its turn adds to the prompt, without the line break that follows the end marker.

    As in TRL, it begins where the tokens part from the prompt's: its first may be joined with the header's last.
    """
    ids = ids_of(messages)
    labels = [-100] * len(ids)
    for turn in (turn for turn, message in enumerate(messages) if message["role"] == "assistant"):
        prompt, with_answer = ids_of(messages[:turn], add_generation_prompt=True), ids_of(messages[: turn + 1])
        answer = slice(common_prefix_length(prompt, with_answer), len(with_answer) - 1)
        labels[answer] = ids[answer]
    return {"input_ids": ids, "labels": labels}


def losses(trainer, batches, rates):
    """The trainer's loss on each batch, with an update by its own optimizer after each."""
    trainer.create_optimizer()
    for rows, rate in zip(batches, rates, strict=True):
        loss = trainer.compute_loss(trainer.model.train(), trainer.data_collator(rows))
        yield loss.item()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(trainer.model.parameters(), trainer.args.max_grad_norm)
        for group in trainer.optimizer.param_groups:
            group["lr"] = rate
        trainer.optimizer.step()
        trainer.optimizer.zero_grad()


with tempfile.TemporaryDirectory() as folder:
    if request["kind"] == "sft":
        rows = [labelled(record["messages"]) for record in request["records"]]
        trainer = SFTTrainer(request["model"], SFTConfig(folder, **settings), train_dataset=Dataset.from_list(rows))
        ids = [row["input_ids"] for row in rows]
        chat = pipeline("text-generation", model=request["export"])
        said = chat([{"role": "user", "content": request["question"]}], max_new_tokens=30, do_sample=False)
        reply = said[0]["generated_text"][-1]["content"]
        del chat
    else:
        config, pairs = DPOConfig(folder, beta=request["beta"], **settings), Dataset.from_list(request["records"])
        trainer, reply = DPOTrainer(request["model"], args=config, train_dataset=pairs), None
        sides = ("chosen_ids", "rejected_ids")
        ids = [row["prompt_ids"] + row[side] for row in trainer.train_dataset for side in sides]
        # TRL counts the line break after the end marker as a part of the answer, and Marin does not.
        rows = [row | {side: row[side][:-1] for side in sides} for row in trainer.train_dataset]
    batches = [[rows[index] for index in batch] for batch in request["batches"]]
    print(json.dumps({"ids": ids, "losses": list(losses(trainer, batches, request["rates"])), "reply": reply}))

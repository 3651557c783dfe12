"""Model-written records with the fields that the hub's copies of the usual sets have, odd spacing included."""

BEES, CORK = "What do bees make?", "Cork is lighter than water."


def labelled(texts, labels="ABCDE"):
    return {"text": texts, "label": list(labels[: len(texts)])}


def hellaswag(n):
    how, kind = "[header] How to boil water [title] Fill a pot. [step]", "indomain"
    first, second = (how, "") if n % 2 else (f"A cook lifts pan {n}.", "she AND he")
    endings = ["[substeps] Heat it.  [title] Wait. ", "stir it.", "sing   to it.", f"count to {n}."]
    ids = {"ind": n, "source_id": "wikihow~1", "split": "val", "split_type": kind}
    texts = {"activity_label": "Food", "ctx_a": first, "ctx_b": second, "ctx": f"{first} {second}", "endings": endings}
    return ids | texts | {"label": str(n % 4)}


def arc(n):
    choices = labelled(["wool ", "honey", "glass"], "123" if n % 2 else "ABC")
    return {"id": f"Mercury_{n}", "question": BEES + " " * n, "choices": choices, "answerKey": choices["label"][1]}


def mmlu(n):
    choices = ["B", "A ", "4", f"O {n}"]
    return {
        "question": f" Which _ group is $x_{n}$?\r\n",
        "subject": "college_biology",
        "choices": choices,
        "answer": n % 4,
    }


def mmlu_pro(n):
    options = [f"{size} ___ m" for size in range(3 + n)]
    texts = {"question": f"How far is ___ from {n}? ", "options": options, "answer": "C", "answer_index": 2}
    return {"question_id": n, **texts, "cot_content": "A: Count them.", "category": "math", "src": "ori_mmlu-algebra"}


def piqa(n):
    return {"goal": f"To dry {n} cups,", "sol1": "wipe them.", "sol2": " fill them.", "label": n % 2}


def siqa(n):
    answers = {"answerA": "glad", "answerB": "cold", "answerC": "late"}
    return {"context": f"Robin won {n} races.", "question": "How does Robin feel?", **answers, "label": str(n % 3 + 1)}


def winogrande(n):
    sentence = "_ was colder.  " if n == 1 else f"Ice beat {n} teas, so I chose the _."
    return {"sentence": sentence, "option1": "tea", "option2": "ice", "answer": str(n % 2 + 1)}


def boolq(n):
    return {"question": f"do {n} corks float", "passage": CORK, "idx": n, "label": 1 - n % 2}


def openbookqa(n):
    choices = labelled(["float", "melt", "sing", "rust"])
    return {"id": f"8-{n}", "question_stem": f"In water, {n} corks", "choices": choices, "answerKey": " A"[n % 2 :]}


def sciq(n):
    wrong = {"distractor3": "tin", "distractor1": "iron", "distractor2": "lead"}
    return {
        "question": f"What floats for {n} days?",
        **wrong,
        "correct_answer": "cork",
        "support": "" if n % 2 else f" {CORK}",
    }


def copa(n):
    choices = {"choice1": "It rained.", "choice2": "I sang."}
    return {
        "premise": f"Road {n} was wet. ",
        **choices,
        "question": ("cause", "effect")[n % 2],
        "idx": n,
        "label": n % 2,
    }


def commonsense_qa(n):
    choices = labelled(["hive", "sea", "bank", "moon", f"bus {n}"])
    texts = {"question": "Where do bees live? ", "question_concept": "bee", "choices": choices}
    return {"id": f"{n}ab", **texts, "answerKey": "ABCDE"[n % 5]}


def lambada(n):
    return {"text": f"He kept {n} bees.\n\n“They  make\nhoney"}


def agieval(n):
    query = f"{CORK}Q: What floats on day {n}? Answer Choices: (A)iron (B)cork\nA: Among A through B, the answer is"
    return {"query": query, "choices": ["(A)iron", "(B)cork"], "gold": [0, 1] if n % 2 else [1]}


def gsm8k(n):
    asked = (
        "A hive fills {} jars a week. How many does it fill in all of a year?",
        "Tom owes {}  coins to each of 52 friends, so what is his debt? ",
        "One bus seats {} and the town has 52 buses. Say how many can ride.",
    )
    count = 20 + n
    return {
        "question": asked[n % 3].format(count),
        "answer": f"{count}*52=<<{count}*52={count * 52}>>{count * 52}\n#### {count * 52:,}",
    }


# Marin's name after `harness:`, the harness's name, and the records.
SETS = {
    "hellaswag": ("hellaswag", hellaswag),
    "arc_easy": ("arc_easy", arc),
    "arc_challenge": ("arc_challenge", arc),
    "mmlu": ("mmlu_college_biology", mmlu),
    "mmlu_college_biology": ("mmlu_college_biology", mmlu),
    "leaderboard_mmlu_pro": ("leaderboard_mmlu_pro", mmlu_pro),
    "piqa": ("piqa", piqa),
    "social_iqa": ("social_iqa", siqa),
    "winogrande": ("winogrande", winogrande),
    "boolq": ("boolq", boolq),
    "openbookqa": ("openbookqa", openbookqa),
    "sciq": ("sciq", sciq),
    "copa": ("copa", copa),
    "commonsense_qa": ("commonsense_qa", commonsense_qa),
    "lambada_openai": ("lambada_openai", lambada),
    "lambada_standard": ("lambada_standard", lambda n: lambada(n) | {"domain": "Adventure"}),
    "agieval": ("agieval_lsat_ar", agieval),
    "agieval_jec_qa_kd": ("agieval_jec_qa_kd", agieval),
}

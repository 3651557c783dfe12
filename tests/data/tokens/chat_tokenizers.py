"""A tokenizer of single bytes with markers for chat, and templates in the styles of published ones."""

import json

from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

MARKERS = ["<|endoftext|>", "<s>", "<|start|>", "<|stop|>"]
HEADED = (
    "{{ bos_token }}{% for m in messages %}<|start|>{{ m.role }}\n{{ m.content }}"
    "{% for call in m.tool_calls %}{{ call.function | tojson }}{% endfor %}<|stop|>{{ '\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
)
# It writes no header before an answer, and insists on its order of roles.
BRACKETED = (
    "{{ bos_token }}{% for m in messages %}{% if (m.role == 'user') != loop.index is odd %}"
    "{{ raise_exception('Roles must alternate.') }}{% elif m.role == 'user' %}[Q] {{ m.content }} [/Q]"
    "{% else %}{{ m.content | trim }}{{ eos_token }}{% endif %}{% endfor %}"
)
# It drops the reasoning of every answer but the last.
FORGETFUL = HEADED.replace("m.content", "m.content if loop.last else m.content.split('</think>')[-1]")


def write_tokenizer(folder, template=HEADED, **settings):
    """Like most, it puts a start token before any text."""
    letters = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({letter: index for index, letter in enumerate(letters)}, []))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    tokenizer.add_special_tokens(MARKERS)
    tokenizer.add_tokens(["</think>"])
    tokenizer.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 257)])
    folder.mkdir(parents=True, exist_ok=True)
    tokenizer.save(str(folder / "tokenizer.json"))
    named = {"bos_token": "<s>", "eos_token": {"content": "<|endoftext|>"}, "chat_template": template}
    (folder / "tokenizer_config.json").write_text(json.dumps(named | settings))
    return tokenizer


def shown(tokenizer, ids, trained):
    """The text, with what is trained on between « and »."""
    pieces, before = [], False
    for token, now in zip([*map(int, ids), None], [*trained, False], strict=True):
        pieces.append("" if now == before else "«" if now else "»")
        pieces.append("" if token is None else tokenizer.decode([token], skip_special_tokens=False))
        before = now
    return "".join(pieces)


def turns(*texts):
    return [{"role": ("user", "assistant")[number % 2], "content": text} for number, text in enumerate(texts)]

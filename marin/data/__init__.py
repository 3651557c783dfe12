"""From raw text to training sequences: read, curate, tokenize, sort into cells, mix. See docs/data.md."""

from marin.data.corpus import Corpus, prepare
from marin.data.data_file import load_data_file
from marin.data.mixing.mixture import Mixture, mix, read_epochs, read_mixture
from marin.data.reading.step import read
from marin.data.spec import DataSpec, Source, Task, default_data
from marin.data.stored.shards import read_stats
from marin.data.tasks.generation import Generation
from marin.data.tasks.template import Template
from marin.data.tokens.step import tokenize
from marin.data.tokens.tokenizer import TokenizerInfo, read_tokenizer
from marin.data.topics.census import composition, read_composition

__all__ = [
    "Corpus",
    "DataSpec",
    "Generation",
    "Mixture",
    "Source",
    "Task",
    "Template",
    "TokenizerInfo",
    "composition",
    "default_data",
    "load_data_file",
    "mix",
    "prepare",
    "read",
    "read_composition",
    "read_epochs",
    "read_mixture",
    "read_stats",
    "read_tokenizer",
    "tokenize",
]

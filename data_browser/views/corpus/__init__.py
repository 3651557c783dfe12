"""The pages about a corpus and its documents."""

from data_browser.views.corpus.composition import composition, corpus_slice
from data_browser.views.corpus.document import document
from data_browser.views.corpus.source import source

CORPUS_VIEWS = {"composition": composition, "slice": corpus_slice, "source": source, "document": document}

"""The pages about a corpus and its documents."""

from data_browser.views.corpus.composition import composition, corpus_slice
from data_browser.views.corpus.document import one_document
from data_browser.views.corpus.source import all_documents

CORPUS_VIEWS = {"composition": composition, "slice": corpus_slice, "source": all_documents, "document": one_document}

"""The pages about a corpus and its documents."""

from data_browser.views.corpus.composition import composition, corpus_slice

CORPUS_VIEWS = {"composition": composition, "slice": corpus_slice}

"""Links to the tables of documents. A published site has none, since a crawl of them would copy the whole corpus."""

from data_browser.store import UNREADABLE
from data_browser.tables.opening import opener_of
from data_browser.tables.stages import config_name
from data_browser.tables.table import Address
from data_browser.visit import Visit
from marin.executor import Attempt

REMOVED = "removed"  # as a fate: for any reason
_OWN_FATE = {"ScreenConfig": REMOVED, "CurateConfig": "kept", "TokenizeConfig": "kept", "SortConfig": "kept"}


def own_fate(attempt: Attempt) -> str:
    """Which of a source's documents a step is about, or nothing if it is about them all."""
    return _OWN_FATE.get(config_name(attempt), "")


def has_documents(visit: Visit, attempt: Attempt) -> bool:
    """Whether this attempt is its step's result, and has a table that the visitor may see."""
    try:
        is_result = attempt.entry.result is not None and attempt.entry.result.number == attempt.number
        return not visit.audience.published and is_result and not attempt.gone and opener_of(attempt) is not None
    except UNREADABLE:
        return False


def documents_link(visit: Visit, attempt: Attempt, q: str = "") -> str | None:
    """The table of a result's documents, or of those that contain `q`. None if it has no table."""
    if not has_documents(visit, attempt):
        return None
    return visit.link("source", name=attempt.entry.name, key=attempt.entry.key, fate=own_fate(attempt), q=q)


def document_link(visit: Visit, address: Address, number: int) -> str | None:
    return visit.link("document", **vars(address), row=number + 1)


def label_of(address: Address, number: int) -> str:
    """What pages call a document of another table."""
    folder, _, stage = address.name.rpartition("/")
    name = folder.removeprefix("data/") if stage in ("read", "screen", "curate", "tokenize", "sort") else address.name
    where = f"{address.source}, held out" if stage.endswith("held_out") else address.source or name
    return f"{where}, no. {number + 1:,}"

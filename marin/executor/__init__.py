"""Steps, keys, plans, the store and the back ends. Nothing here knows about machine learning."""

from marin.executor.action import Action, Findings, Selection
from marin.executor.planning.corrections import corrected
from marin.executor.store.entry import Attempt, Entry
from marin.executor.store.launches import Launch
from marin.executor.store.store import Store

__all__ = ["Action", "Attempt", "Entry", "Findings", "Launch", "Selection", "Store", "corrected"]

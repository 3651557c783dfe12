"""Steps, keys, plans, the store and the back ends. Nothing here knows about machine learning."""

from marin.executor.store.entry import Attempt, Entry
from marin.executor.store.launches import Launch
from marin.executor.store.store import Store

__all__ = ["Attempt", "Entry", "Launch", "Store"]

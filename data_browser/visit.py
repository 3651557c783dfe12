"""What a view is given: the store, the URL's parameters, who is looking, and how to link to other pages."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from starlette.datastructures import QueryParams

from data_browser.states import LaunchState, launch_state
from data_browser.store import RECENT_LAUNCHES, ConfinedStore, NotFound
from marin.executor import Entry, Launch
from marin.executor.upkeep.catalog import label_of

type Shown = dict[str, Any]


@dataclass(frozen=True)
class Audience:
    """Who a page is for, and what they may see. `logs` also covers error messages and host names."""

    published: bool = False
    samples: bool = True
    logs: bool = True


@dataclass(frozen=True)
class Visit:
    """One request for a page. `locate(view, query)` is another page's URL, or None if the site leaves that out."""

    store: ConfinedStore
    query: QueryParams
    audience: Audience
    locate: Callable[[str, QueryParams], str | None]
    states: dict[str, LaunchState] = field(default_factory=dict)  # the pages of one publication share these

    def state(self, launch: Launch) -> LaunchState:
        if launch.id not in self.states:
            self.states[launch.id] = launch_state(self.store, launch)
        return self.states[launch.id]

    def launch(self, suits: Callable[[Launch], object]) -> Launch | None:
        """The launch that the address names, or else the latest that suits the view."""
        if self.text("launch"):
            return self.store.launch(self.text("launch"))
        return self.store.latest_launch(suits)

    @property
    def wants_every_launch(self) -> bool:
        """Whether to read every launch. That can take seconds, so a served page does it only with `all=1`."""
        return self.audience.published or bool(self.text("all"))

    def launches(self, also: str = "") -> list[Launch]:
        """The launches that a page about many launches covers, newest first."""
        found = self.store.newest_launches(every=self.wants_every_launch, also=also)
        return [launch for launch in found if isinstance(launch, Launch)]

    def link_to_every_launch(self, view: str) -> str | None:
        """This page again, made from every launch. None if it already is."""
        if self.wants_every_launch or len(self.store.launch_ids()) <= RECENT_LAUNCHES:
            return None
        return self.locate(view, QueryParams([*self.query.multi_items(), ("all", "1")]))

    def entry(self) -> Entry | None:
        """The step that the address names, under its `key` or as NAME:KEY, or else under its current key."""
        if self.text("key"):
            return self.store.entry(self.text("name"), self.text("key"))
        name, _, key = self.text("name").partition(":")
        if not key:
            return self.store.current(name) if name else None
        if len(found := self.store.named(name, key)) > 1:
            raise NotFound(f"{name}:{key} could be any of {', '.join(label_of(*each.place) for each in found)}.")
        return found[0] if found else None

    def text(self, name: str) -> str:
        return self.query.get(name, "")

    def number(self, name: str) -> int:
        text = self.text(name) or "0"
        if not (text.isascii() and text.isdigit() and len(text) < 16):
            raise NotFound(f"The address has {name}={text[:40]!r}, where a whole number belongs.")
        return int(text)

    def link(self, view: str, /, **parameters: Any) -> str | None:
        """The URL of a view. Empty parameters are left out, and a list gives its parameter several times."""
        lists = {name: value if isinstance(value, list) else [value] for name, value in parameters.items()}
        pairs = [(name, str(value)) for name, values in lists.items() for value in values if value]
        return self.locate(view, QueryParams(pairs))

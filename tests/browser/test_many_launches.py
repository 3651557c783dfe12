"""A page reads the recent launches only, and offers the rest."""

import pytest

from data_browser import store
from tests.browser.outputs import launch, writing

FIRST = writing("first")


@pytest.fixture
def launches(site, monkeypatch):
    """The oldest has a run and a reader of `first`, which the later ones have dropped."""
    monkeypatch.setattr(store, "RECENT_LAUNCHES", 2)
    monkeypatch.setattr("data_browser.visit.RECENT_LAUNCHES", 2)
    old = writing("old-run", reads=(FIRST.output,), facts={"active_params": 10, "tokens": 8})
    new = writing("new-run", facts={"active_params": 10, "tokens": 8})
    return [launch(site, FIRST), launch(site, old), *(launch(site, FIRST, new) for _ in range(4))]


def test_no_page_reads_every_launch_unasked(site, launches):
    store._launch.cache_clear()
    for view, query in [("", {}), ("voyage", {}), ("overlay", {}), ("step", {"name": "first"})]:
        site.html(view, **query)
    assert store._launch.cache_info().currsize == 3  # the two newest, and the one that ran `first`


@pytest.mark.parametrize(("view", "query"), [("", {}), ("overlay", {}), ("step", {"name": "first"})])
def test_what_only_an_old_launch_knows_is_a_link_away(site, launches, view, query):
    old = "old-run" if view else launches[1]
    recent, complete = site.html(view, **query), site.html(view, **query, all=1)
    assert old not in recent
    assert "all=1" in recent
    assert old in complete
    assert "Look through all" not in complete


def test_a_link_to_an_old_run_still_opens(site, launches):
    assert 'value="old-run" checked' in site.html("overlay", run="old-run")

"""From a view's name and a visit to HTML. The server and the published site both come through here."""

import datetime
import functools
import json
import math
import re
import subprocess
import sys
import time
from collections.abc import Callable
from importlib import resources
from typing import Any

import jinja2

from data_browser.curves import curves
from data_browser.findings import findings
from data_browser.privacy import without_machine_paths
from data_browser.run_index import voyage_link
from data_browser.runs import runs_of
from data_browser.states import StepState, title_of
from data_browser.store import UNREADABLE, NotFound, why_unreadable
from data_browser.views.batch import batch
from data_browser.views.corpus import CORPUS_VIEWS
from data_browser.views.corpus.launches import has_data
from data_browser.views.experiments import experiment, experiments
from data_browser.views.files import files
from data_browser.views.overlay import overlay
from data_browser.views.results import report, scores
from data_browser.views.step import step
from data_browser.views.trials import comparison, sweep
from data_browser.views.voyage import voyage
from data_browser.visit import Shown, Visit
from marin.basics.formatting import byte_size, duration, plural, quantity
from marin.executor import Launch
from marin.executor.store.redaction import redact_url
from marin.executor.upkeep.catalog import size_of
from marin.report.templating import template_environment
from marin.scaling.trials.comparison import times

VIEWS: dict[str, Callable[[Visit], Shown]] = {
    "index": experiments,
    "experiment": experiment,
    "voyage": voyage,
    "overlay": overlay,
    "batch": batch,
    "scores": scores,
    "comparison": comparison,
    "sweep": sweep,
    "step": step,
    "files": files,
    **CORPUS_VIEWS,
}
# These give their whole text themselves, without a template. `curves` is a script, and `report` a page.
DOCUMENTS: dict[str, Callable[[Visit], str]] = {"curves": curves, "report": report}

# No inline script or style, no eval, and nothing from another host.
POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; frame-src 'self'; "
    "form-action 'self'; base-uri 'none'"
)

_STATIC = resources.files("data_browser") / "static"
_TYPE_OF_SUFFIX = {"css": "text/css; charset=utf-8", "js": "text/javascript; charset=utf-8", "svg": "image/svg+xml"}
MEDIA_TYPES = {
    name: _TYPE_OF_SUFFIX[suffix]
    for name in sorted(["vega.js", *(file.name for file in _STATIC.iterdir())])
    if (suffix := name.rpartition(".")[2]) in _TYPE_OF_SUFFIX
}

_BUNDLE = "import sys, vl_convert; sys.stdout.buffer.write(vl_convert.javascript_bundle().encode())"


def render(view: str, visit: Visit) -> tuple[int, bytes]:
    """The HTTP status and the page. What cannot be shown becomes a page that says why."""
    try:
        if view in DOCUMENTS:
            return 200, _for_audience(DOCUMENTS[view](visit), visit)
        if view not in VIEWS:
            raise NotFound(f"There is no page named {view!r}.")
        return 200, _fill(view, visit, VIEWS[view](visit))
    except NotFound as error:
        status, title, message = 404, "Not found", str(error)
    except (*UNREADABLE, jinja2.UndefinedError) as error:
        status, title, message = 500, "This cannot be read", why_unreadable(error)
    return status, _fill("problem", visit, {"title": title, "message": message})


def suffix_of_view(view: str) -> str:
    return "js" if view == "curves" else "html"


def media_type_of(suffix: str) -> str:
    return _TYPE_OF_SUFFIX.get(suffix, "text/html; charset=utf-8")


@functools.cache
def read_asset(name: str) -> bytes:
    """The style sheet or a script. Vega comes out of vl-convert, which has it for the report's charts."""
    if name == "vega.js":  # in a process of its own, so that the bundler's memory does not stay with the server
        return subprocess.run([sys.executable, "-P", "-c", _BUNDLE], stdout=subprocess.PIPE, check=True).stdout
    return (_STATIC / name).read_bytes()


def compile_templates() -> None:
    """Compile every template at the start, so that no page's first visitor waits for that."""
    for name in _environment().list_templates():
        _environment().get_template(name)


def _fill(view: str, visit: Visit, shown: Shown) -> bytes:
    def step_link(state: StepState, launch: Launch) -> str | None:
        if state.key and state.run:
            return visit.link("step", name=state.stored_as, key=state.key)
        return visit.link("step", name=state.name, launch=launch.id)

    common = {"view": view, "visit": visit, "audience": visit.audience, "link": visit.link, "step_link": step_link}
    common |= {each.__name__: functools.partial(each, visit) for each in (findings, voyage_link)}
    common |= {"has_data": has_data, "runs_of": runs_of}
    defaults = {"launch": None, "live": False, "now": time.time(), "policy": POLICY}
    return _for_audience(_environment().get_template(f"{view}.html").render(defaults | common | shown), visit)


def _for_audience(page: str, visit: Visit) -> bytes:
    if visit.audience.published:
        page = without_machine_paths(_without_prefix(page, visit.store.prefix), visit.store)
    return page.encode(errors="replace")  # files that are not UTF-8 arrive with lone surrogates


def _without_prefix(page: str, prefix: str) -> str:
    """Take the store's location out of a published page. The same letters inside a longer path stay."""
    escaped = _environment().filters["escape"](prefix)
    named = rf"(?<![\w/.<-]){re.escape(escaped)}(?:(/)|(?![\w-]|\.\w))"
    return re.sub(named, lambda match: "" if match[1] else "the store", page)


@functools.cache
def _environment() -> jinja2.Environment:
    environment = template_environment("data_browser")
    environment.filters |= {
        "bytes": byte_size,
        "cost": _cost,
        "duration": duration,
        "json": json.dumps,
        "launch_title": title_of,
        "moment": lambda seconds: datetime.datetime.fromtimestamp(seconds, datetime.UTC),
        "percent": lambda share: f"{math.floor(share * 100 + 1e-6)}%",
        "plural": plural,
        "quantity": quantity,
        "redacted": redact_url,
        "size_of": size_of,
        "spec": _chart_json,
        "times": times,
    }
    return environment


def _cost(gpu_hours: float, cpu_hours: float) -> str:
    hours, kind = (gpu_hours, "GPU") if gpu_hours else (cpu_hours, "CPU")
    amount, unit = (hours, "h") if hours >= 1 else (hours * 60, "min") if hours >= 1 / 60 else (hours * 3600, "s")
    return f"{quantity(round(amount, 1 if amount < 10 else None))} {kind}-{unit}"


def _chart_json(chart: dict[str, Any]) -> str:
    """A chart as JSON. The NaN losses of a run that diverged become null, because JSON has no NaN."""
    finite = json.loads(json.dumps(chart), parse_constant=lambda _: None)
    return json.dumps({key: value for key, value in finite.items() if key != "$schema"}, separators=(",", ":"))

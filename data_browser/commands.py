"""`marin browse` and `marin publish`. The web stack is imported only when one of them runs."""

import argparse
import sys

from marin.basics.formatting import plural
from marin.cli.common import add_command, add_hosts, open_store

DEFAULT_PORT = 8535


def add_parsers(subparsers: argparse._SubParsersAction) -> None:
    parser = add_command(subparsers, "browse", browse)
    parser.add_argument("--port", type=int, help=f"default: {DEFAULT_PORT}, or any free port if that is taken")
    add_hosts(parser)

    parser = add_command(subparsers, "publish", publish)
    parser.add_argument("out", metavar="OUT", help="a folder or a bucket's URL: empty, or published to before")
    parser.add_argument(
        "--samples",
        action="store_true",
        help="include text: sample documents, the batches behind spikes, and what reports quote",
    )
    parser.add_argument("--logs", action="store_true", help="include logs, error messages and host names")


def browse(arguments: argparse.Namespace) -> int:
    """Serve a store to your web browser. Nothing is written."""
    from data_browser.server import serve
    from data_browser.store import ConfinedStore
    from marin.basics.listening import listen

    store = ConfinedStore(arguments.prefix)  # it may be empty still: the page then waits for the first launch
    if not store.storage.names(store.prefix):
        print(f"Nothing has run in {store.prefix} yet. If your store is elsewhere, give --prefix.", file=sys.stderr)
    ports = [DEFAULT_PORT, 0] if arguments.port is None else [arguments.port]
    serve(store, listen(arguments.host, ports), [arguments.host, *arguments.allow_host])
    return 0


def publish(arguments: argparse.Namespace) -> int:
    """Write a store's experiments, runs, reports, scores, steps and data composition as a static site."""
    from data_browser.publishing import publish_site
    from data_browser.store import ConfinedStore
    from data_browser.visit import Audience

    store = ConfinedStore(open_store(arguments).prefix)
    audience = Audience(published=True, samples=arguments.samples, logs=arguments.logs)
    index, pages = publish_site(store, arguments.out, audience)
    print(f"Published {plural(pages, 'page')}: {index}")
    if left_out := [f"--{flag}" for flag in ("samples", "logs") if not getattr(arguments, flag)]:
        print(f"Left out unless you ask: {', '.join(left_out)}")
    return 0

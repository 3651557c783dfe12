"""`marin serve`: any model behind OpenAI's API."""

import argparse
import os
import re
import sys

from marin.cli.common import add_command, add_hosts, plain
from marin.cli.generate import add_model_arguments, load_text_model
from marin.errors import MarinError

KEY_VARIABLE = "MARIN_API_KEY"


def add_parsers(subparsers: argparse._SubParsersAction) -> None:
    parser = add_command(subparsers, "serve", serve)
    add_model_arguments(parser, "MODEL")
    add_hosts(parser)
    parser.add_argument("--port", type=int, default=8536, help="0 takes any free port (default: %(default)s)")
    parser.add_argument("--api_key", metavar="KEY", help=f"which clients must send (default: {KEY_VARIABLE})")
    parser.add_argument("--name", help="what clients call the model (default: as you named it here)")
    parser.add_argument("--slots", type=int, help="choices that are written at once (default: 8 for each device)")
    parser.add_argument("--queue", type=int, default=512, help="choices that may wait (default: %(default)s)")
    parser.add_argument("--truncate", action="store_true", help="cut the start of a prompt that exceeds the context")


def serve(arguments: argparse.Namespace) -> None:
    """Serve a model through OpenAI's API for completions and chat.

    On any address but loopback it needs a key.
    """
    from marin.basics.listening import is_loopback, listen, url_of

    key = _key(arguments)
    for flag, least in (("slots", 1), ("queue", 0)):
        if (value := getattr(arguments, flag)) is not None and value < least:
            raise MarinError(f"--{flag} is {value}. Make it at least {least}.")
    with listen(arguments.host, [arguments.port]) as listener:  # before the model, which may take minutes to load
        if not is_loopback(listener):
            if key is None:
                raise MarinError(f"Other machines can reach that --host. Give --api_key, or set {KEY_VARIABLE}.")
            print("Traffic, the key included, is not encrypted. Use a private network or a proxy.", file=sys.stderr)
        model = load_text_model(arguments)
        from marin.generate.conversations import NO_TEMPLATE
        from marin.generate.serving.batching import Batcher
        from marin.generate.serving.replies import Served
        from marin.generate.serving.server import Server

        served = Served(model, arguments.name or arguments.source, arguments.truncate)
        if served.conversations.template is None:
            print(NO_TEMPLATE, file=sys.stderr)
        batcher = Batcher(model, arguments.slots, arguments.queue)
        server = Server(served, batcher, [arguments.host, *arguments.allow_host], key)
        print(f"Serving {plain(served.name)} at {url_of(listener)}/v1  (Ctrl-C stops it)", flush=True)
        server.run([listener])


def _key(arguments: argparse.Namespace) -> str | None:
    """An empty --api_key is refused, since it is most likely a variable that was not set."""
    key = (os.environ.get(KEY_VARIABLE) or None) if arguments.api_key is None else arguments.api_key
    if key is not None and not re.fullmatch("[!-~]+", key):
        raise MarinError("The API key is empty or cannot be sent in a header. Use ASCII characters and no spaces.")
    return key

"""`marin init`: a copy of the experiments to edit, for those who have installed Marin without its checkout."""

import argparse
import os
import shlex
from pathlib import Path

from marin.basics.formatting import plural
from marin.cli.common import plain
from marin.errors import MarinError
from marin.executor.store.storage import storage_for

_PACKAGE = Path(__file__).resolve().parents[1]


def add_parsers(subparsers: argparse._SubParsersAction) -> None:
    parser = subparsers.add_parser("init", help=(init.__doc__ or "").partition("\n")[0], description=init.__doc__)
    parser.set_defaults(run=init)
    parser.add_argument("folder", metavar="DIR", help="the project's folder, which is created if need be")


def init(arguments: argparse.Namespace) -> None:
    """Write an editable copy of the experiments to DIR/experiments.

    A file that is already there is never overwritten.
    """
    if "://" in arguments.folder or not arguments.folder:
        raise MarinError(f"{arguments.folder!r} is not a folder on this machine. Give one, such as my-project or `.`.")
    project = Path(os.path.expanduser(arguments.folder))
    target = project / "experiments"
    originals = _originals()
    try:
        target.mkdir(parents=True, exist_ok=True)
        written = [name for name, content in originals.items() if _create(target / name, content)]
        edited = [name for name, content in originals.items() if (target / name).read_bytes() != content]
    except OSError as error:
        place = plain(str(error.filename or target))
        raise MarinError(f"Cannot write {place}: {error.strerror}. Choose another folder.") from None

    shown = plain(str(target))
    print(f"Wrote {plural(len(written), 'file')} to {shown}." if written else f"{shown} already has every file.")
    if edited:
        print(f"Kept your own {', '.join(edited)}. To get Marin's version of one, move yours away and run this again.")
    enter = "" if project.samefile(".") else f"  cd {shlex.quote(plain(os.path.abspath(project)))}\n"
    print(f"\nNext:\n{enter}  python experiments/hero_535b.py --scale smoke")


def _originals() -> dict[str, bytes]:
    """The experiments' files by name. A wheel has them inside the package, and a checkout beside it."""
    folder = _PACKAGE / "_experiments" if (_PACKAGE / "_experiments").is_dir() else _PACKAGE.parent / "experiments"
    files = [*folder.glob("[!.]*.py"), *folder.glob("data/**/[!.]*")]
    if not files:
        raise MarinError("This installation of Marin has lost its experiments. Install it again.")
    return {file.relative_to(folder).as_posix(): file.read_bytes() for file in sorted(files) if file.is_file()}


def _create(file: Path, content: bytes) -> bool:
    """Write a file unless it exists. It appears whole or not at all, so a broken copy never passes for an edit."""
    return not os.path.lexists(file) and storage_for(str(file)).create(str(file), content)

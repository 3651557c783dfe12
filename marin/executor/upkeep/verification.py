"""Checks a result's bytes against its manifest. Plans check only names and sizes, so this finds what they cannot."""

from marin.executor.store.content import Content, damage, join
from marin.executor.store.entry import Attempt
from marin.executor.store.storage import checksum, storage_for


def verify(attempt: Attempt) -> list[str]:
    """What is wrong with a result, or with the parts that an unfinished run has committed."""
    content = attempt.content
    problems = _problems(content) if attempt.status == "done" else []
    for name, part in content.parts.items():
        problems += [f"part {name}: {problem}" for problem in _problems(part)]
    return problems


def _problems(content: Content) -> list[str]:
    found = storage_for(content.url).files(content.url)
    for name, info in found.items():
        # A bucket supplies the checksum of what it holds. A disk has to be read.
        if info.crc is None and name in content.manifest and info.size == content.manifest[name][0]:
            found[name] = info._replace(crc=checksum(join(content.url, name)))
    return damage(content.manifest, found)

"""Whether the code that is about to run is the code that the plan's key describes."""

import sys

from marin.errors import MarinError
from marin.executor.fingerprint.graph import CodeReader, Fingerprint
from marin.executor.fingerprint.values import constant_hash


class CodeCheck:
    """What is needed to check that the code still matches its fingerprint. It is small enough to go with each job."""

    def __init__(self, fingerprint: Fingerprint, has_user_code: bool) -> None:
        self.has_user_code = has_user_code  # in the key or under a version. Most of Marin's own steps have none.
        self._definitions: dict[tuple[str, str], tuple[str, str]] = {}
        self._constants: dict[tuple[str, str], str] = {}
        for found in fingerprint.examined:
            if found.definition:
                module, source, name = found.definition
                self._definitions[module, name] = source.content_hash, source.definition_hash(name)
                if found.constant:
                    self._constants[module, name] = found.constant

    def verify(self) -> None:
        """In the driver: raise if the files no longer say what they said when the plan was made."""
        reader = CodeReader()
        for (module, name), (content_hash, definition_hash) in self._definitions.items():
            source = reader.source_at(reader.locate(module))
            if source and source.content_hash != content_hash and source.definition_hash(name) != definition_hash:
                raise MarinError(
                    f"{source.name}.{name} differs from the plan's: {source.path} has been edited since. Launch again."
                )

    def verify_constants(self) -> None:
        """In a worker: raise if importing a module gave a constant another value than it has in the driver."""
        for (module, name), expected in self._constants.items():
            if module in sys.modules and constant_hash(getattr(sys.modules[module], name, None)) != expected:
                raise MarinError(
                    f"{module}.{name} differs from the plan's: importing {module} gave this worker another value than "
                    "the driver has. Pass the value in the step's config."
                )

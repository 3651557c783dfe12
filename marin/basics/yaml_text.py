"""The loader for users' YAML: data files, options files, and lists and mappings in flags."""

from typing import Any

import yaml

from marin.basics.text import HEAD_BYTES, decoded, encoding_of, without_lone_surrogates
from marin.errors import MarinError

_NULLS = ("", "~", "null", "Null", "NULL")


def load_yaml(content: str | bytes, what: str, *, nulls: bool = False) -> Any:
    """Mappings, lists and text. With `nulls`, an empty value or an unquoted `null` is None.

    Every scalar stays text, whatever its tag, for the caller to convert. YAML's own guesses would turn the name `no`
    into False and `010` into 8, and would take `1e-6` for no number. Errors call the content `what`.
    """

    class Loader(yaml.BaseLoader):
        def construct_scalar(self, node: Any) -> Any:
            if "\0" in node.value:
                raise MarinError(f"{what}, line {node.start_mark.line + 1} has a NUL character. Remove it.")
            return None if nulls and not node.style and node.value in _NULLS else without_lone_surrogates(node.value)

        def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict:
            own: dict[str, Any] = {}
            merged: dict[str, Any] = {}
            for key, value_node in node.value:
                place, value = f"{what}, line {key.start_mark.line + 1}", self.construct_object(value_node)
                if not isinstance(key, yaml.ScalarNode):
                    raise MarinError(f"{place} has a list or a mapping where a name belongs. Put it in quotes.")
                if (name := self.construct_scalar(key) or key.value) in own:
                    raise MarinError(f"{place} repeats {name!r}, and so sets {name} twice. Remove or rename one.")
                if name != "<<":
                    own[name] = value
                    continue
                for shared in reversed(value if isinstance(value, list) else [value]):
                    if not isinstance(shared, dict):
                        raise MarinError(f"{place}: `<<` takes a mapping, or a list of them.")
                    merged |= shared
            return merged | own

    if isinstance(content, bytes):
        content = decoded(content, encoding_of(content[:HEAD_BYTES]), what, "Save it as UTF-8.")
    try:
        return yaml.load(content, Loader)
    except (yaml.YAMLError, ValueError, OverflowError) as error:  # the last two come from escapes such as \U99999999
        mark = getattr(error, "problem_mark", None)
        detail = f"line {mark.line + 1}: {getattr(error, 'problem', '')}" if mark else str(error).splitlines()[0]
        raise MarinError(f"{what} is not valid YAML: {detail}.") from None
    except RecursionError:
        raise MarinError(f"{what} is nested too deeply.") from None

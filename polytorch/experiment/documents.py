"""YAML 1.2 documents as plain values, and the dotted keys that reach into them."""

import io
import re
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML, YAMLError
from ruamel.yaml.constructor import DuplicateKeyError, SafeConstructor
from ruamel.yaml.error import MarkedYAMLError
from ruamel.yaml.nodes import ScalarNode
from ruamel.yaml.representer import RoundTripRepresenter

from polytorch.atomic import write_atomically
from polytorch.errors import InputError

TAG = "tag:yaml.org,2002:"
MAX_BYTES = 200_000
MAX_VALUES = 100_000  # with aliases written out


class _Spelled(float):
    """A number that keeps its spelling, since 007 and 1.10 can be names too."""

    text: str

    def __str__(self) -> str:
        return self.text


class _Constructor(SafeConstructor):
    def construct_number(self, node: ScalarNode) -> int | float:
        number = self.construct_yaml_int(node) if node.tag == f"{TAG}int" else self.construct_yaml_float(node)
        if str(number) == node.value:
            return number
        spelled = _Spelled(number)
        spelled.text = node.value
        return spelled


class _Representer(RoundTripRepresenter):
    def represent_spelled(self, number: _Spelled) -> ScalarNode:
        return self.represent_scalar(
            self.dumper.resolver.resolve(ScalarNode, number.text, (True, False)), number.text
        )


_Constructor.add_constructor(f"{TAG}int", _Constructor.construct_number)
_Constructor.add_constructor(f"{TAG}float", _Constructor.construct_number)
_Constructor.add_constructor(f"{TAG}timestamp", _Constructor.construct_yaml_str)  # YAML 1.2 has no dates
_Representer.add_representer(_Spelled, _Representer.represent_spelled)


def read_document(path: Path) -> dict[str, Any]:
    try:
        with path.open("rb") as file:
            content = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None
    if len(content) > MAX_BYTES:
        raise InputError(f"{path} is over {MAX_BYTES:,} bytes, so it is not a config; try `polytorch fit`")
    values = _parse(content, str(path))
    if not isinstance(values, dict):
        raise InputError(f"{path} holds no `key: value` settings; `polytorch init` writes a config to copy")
    return values


def write_document(path: Path, values: Mapping[str, Any]) -> None:
    yaml, text = YAML(pure=True), io.BytesIO()
    yaml.Representer, yaml.width = _Representer, MAX_BYTES
    yaml.dump(values, text)
    write_atomically(path, text.getvalue())


def parse_override(override: str) -> tuple[str, Any]:
    """The key and the value of `section.key=value`. Only words, lists, mappings and quotes are YAML."""
    key, equals, text = (part.strip() for part in override.partition("="))
    if not (key and equals):
        raise InputError(f"{override!r} is not a setting; write section.key=value, such as model.degree=3")
    if re.fullmatch(r"""[+-]?[\w.][\w.+-]*|[\[{"'].*|""", text):
        with suppress(InputError):
            return key, _parse(text.encode(errors="surrogateescape"), key)
    return key, text


def assigned(values: Mapping[str, Any], key: str, value: Any) -> dict[str, Any]:
    """A copy of `values` with this dotted key set."""
    first, dot, rest = key.partition(".")
    if dot:
        section = values.get(first)
        value = assigned(section if isinstance(section, Mapping) else {}, rest, value)
    return {**values, first: value}


def flattened(values: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Nested keys as dotted ones."""
    flat: dict[str, Any] = {}
    for key, value in values.items():
        more = (
            flattened(value, f"{prefix}{key}.") if isinstance(value, Mapping) else {f"{prefix}{key}": value}
        )
        if repeated := more.keys() & flat.keys():
            raise InputError(f"{min(repeated)!r} is given twice; give each key once")
        flat |= more
    return flat


def _parse(content: bytes, label: str) -> Any:
    yaml = YAML(typ="safe", pure=True)
    yaml.Constructor = _Constructor
    try:
        values = yaml.load(content)
    except MarkedYAMLError as error:
        raise InputError(f"{label}, line {error.problem_mark.line + 1}: {_explain(error, content)}") from None
    except (YAMLError, ValueError, TypeError, OverflowError, RecursionError) as error:
        raise InputError(f"{label} is not YAML in UTF-8: {str(error).splitlines()[0]}") from None
    pending = [values]
    for value in pending:
        if isinstance(value, dict | list):
            pending += value.values() if isinstance(value, dict) else value
        if len(pending) > MAX_VALUES:
            raise InputError(f"{label} holds over {MAX_VALUES:,} values once its aliases are written out")
    return values


def _explain(error: MarkedYAMLError, content: bytes) -> str:
    if isinstance(error, DuplicateKeyError):
        return f"{error.problem.partition(' with value')[0]}; give each key once"
    if "'\\t'" in error.problem:
        return "YAML allows no tab here; use spaces"
    if "\N{NO-BREAK SPACE}".encode() in content:
        return f"{error.problem}; replace the file's no-break spaces with ordinary ones"
    return f"{error.problem}; check the indentation and brackets, and quote text that has punctuation"

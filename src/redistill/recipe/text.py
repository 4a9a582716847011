"""A recipe's YAML, read into dotted keys. Values stay text until their key's type reads them."""

import os
import re
from pathlib import Path
from typing import Any, NamedTuple

import webencodings
import yaml

from redistill.errors import RedistillError

MAX_BYTES = 1 << 20
_MAX_EXPANDED_BYTES, _NODE_BYTES = 2 * MAX_BYTES, 20
_MAX_DEPTH = 6
_PLAIN_TAGS = {f"tag:yaml.org,2002:{name}" for name in ("str", "seq", "map", "int", "float", "bool", "null")}
# Text copied from a web page has no-break spaces. Those in a line's indent, key and colon cannot be part of a value.
_BEFORE_VALUE = re.compile(r"^[ \xa0]*([\w.]+[ \xa0]*:[ \xa0]*)?", re.MULTILINE)
_REMEDIES = {
    "'\\t'": ". YAML allows no tab here: use spaces",
    "'`'": ". Remove the Markdown fence",
    "escape": ". Put a path with backslashes in single quotes",
}


class Entry(NamedTuple):
    value: Any
    origin: str
    """Where the user wrote it: a file and line, or a flag."""


def read_file(path: Path) -> dict[str, Entry]:
    try:
        with path.open("rb") as file:
            raw = file.read(MAX_BYTES + 1)
        if len(raw) > MAX_BYTES:
            raise RedistillError(f"{path} is over 1 MB, so it is not a recipe. Check the path given to --config.")
        text, _ = webencodings.decode(raw, "utf-8", errors="strict")  # Or UTF-16, after a byte-order mark.
    except OSError as error:
        raise RedistillError(f"cannot read the recipe {path}: {error.strerror}") from None
    except UnicodeDecodeError as error:
        line = raw[: error.start].count(b"\n") + 1
        raise RedistillError(f"{path}, line {line}: the text is not UTF-8. Save the file as UTF-8.") from None
    root, tree = _parse(_BEFORE_VALUE.sub(lambda found: found[0].replace("\xa0", " "), text), str(path))
    if root is None:
        raise RedistillError(f"{path} is empty. Start from a shipped recipe: redistill recipes custom")
    if not isinstance(tree, dict):
        raise RedistillError(f"{path} is not a recipe: it must hold `key: value` lines, with a space after the colon")

    entries: dict[str, Entry] = {}
    for top, node in root.value:
        value = tree[top.value]
        members = [(top.value, value, top)]
        if isinstance(value, dict):
            members = [(f"{top.value}.{name.value}", value[name.value], name) for name, _ in node.value]
        for key, member, name in members:
            origin = f"{path}, line {name.start_mark.line + 1}"
            if key in entries:
                raise RedistillError(f"{origin}: {key} is given twice. Keep one.")
            entries[key] = Entry(member, origin)
    return entries


def read_assignment(assignment: str) -> tuple[str, Any]:
    """The key and value of one `--set KEY=VALUE`. Only a list or a mapping is parsed as YAML."""
    key, equals, text = assignment.partition("=")
    if not equals or not key.strip():
        raise RedistillError(f"--set takes KEY=VALUE, such as recover.ipc=10, but got {assignment!r}")
    if text.strip()[:1] + text.strip()[-1:] in ("[]", "{}") and not os.path.exists(text):
        return key.strip(), _parse(text, f"--set {key}")[1]
    return key.strip(), text


def _parse(text: str, source: str) -> tuple[Any, Any]:
    """The document's root node, which knows its lines, and its value."""
    try:
        root = yaml.compose(text, yaml.BaseLoader)
        return root, root and _Constructor().construct_object(root)
    except yaml.MarkedYAMLError as error:
        problem = ", ".join(part for part in (error.context, error.problem) if part)
        remedy = next((remedy for sign, remedy in _REMEDIES.items() if sign in problem), "")
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise RedistillError(f"{source}{line}: {problem}{remedy}") from None
    except (yaml.YAMLError, ValueError, OverflowError) as error:
        raise RedistillError(f"{source} is not YAML in UTF-8: {str(error).splitlines()[0]}") from None
    except RecursionError:
        raise RedistillError(f"{source} is nested too deeply to be a recipe") from None


class _Constructor(yaml.constructor.BaseConstructor):
    """PyYAML's builder of text, lists and dicts, which here refuses tags, duplicate keys and alias bombs."""

    size = 0

    def construct_object(self, node: Any, deep: bool = False) -> Any:
        self.constructed_objects.clear()  # So that each use of an alias is built again, and counted.
        self.size += _NODE_BYTES + len(node.value)
        parents = self.recursive_objects
        if self.size > _MAX_EXPANDED_BYTES or len(parents) > _MAX_DEPTH or node in parents:
            raise _refusal(node, "too many aliases or nested values for a recipe")
        if node.tag not in _PLAIN_TAGS:
            raise _refusal(node, f"the tag {node.tag} is not allowed. A recipe holds plain values only.")
        return super().construct_object(node, deep)

    def construct_mapping(self, node: Any, deep: bool = False) -> Any:
        mapping = super().construct_mapping(node, deep)
        unseen = set(mapping)
        for key, _ in node.value:
            if key.value not in unseen:
                raise _refusal(key, f"{key.value} is given twice. Keep one.")
            unseen.remove(key.value)
        return mapping


def _refusal(node: Any, problem: str) -> yaml.MarkedYAMLError:
    return yaml.MarkedYAMLError(problem=problem, problem_mark=node.start_mark)

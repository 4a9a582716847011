"""YAML as people save it, read into dotted keys. Values stay text, and nothing is ever constructed from a tag."""

import codecs
import re
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from redistill.errors import RedistillError

MAX_BYTES = 1 << 20
_MAX_NODES = 50_000
_PLAIN_TAGS = {f"tag:yaml.org,2002:{name}" for name in ("str", "seq", "map", "int", "float", "bool", "null")}
# Text copied from a web page has no-break spaces. Those in a line's indent, key and colon cannot be part of a value.
_BEFORE_VALUE = re.compile(r"^[ \xa0]*([\w.]+[ \xa0]*:[ \xa0]*)?", re.MULTILINE)
_MARKS = [
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
]


class Entry(NamedTuple):
    value: Any
    origin: str
    """Where the user wrote it: a file and line, or a flag."""


def read_file(path: Path) -> dict[str, Entry]:
    try:
        with path.open("rb") as file:
            raw = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise RedistillError(f"cannot read the recipe {path}: {error.strerror}") from None
    if len(raw) > MAX_BYTES:
        raise RedistillError(f"{path} is over 1 MB, so it is not a recipe. Check the path given to --config.")
    reader = _Reader(str(path), lines=True)
    root = reader.compose(_BEFORE_VALUE.sub(lambda found: found[0].replace("\xa0", " "), _decode(raw, path)))
    if root is None:
        raise RedistillError(f"{path} is empty. Start from a shipped recipe: redistill recipes custom")
    if not isinstance(root, yaml.MappingNode):
        raise RedistillError(f"{path} is not a recipe: it must hold `key: value` lines, with a space after the colon")
    return reader.entries(root)


def read_assignment(assignment: str) -> tuple[str, Any]:
    """The key and value of one `--set KEY=VALUE`. Only a list or a mapping is parsed as YAML."""
    key, equals, text = assignment.partition("=")
    if not equals or not key.strip():
        raise RedistillError(f"--set takes KEY=VALUE, such as recover.ipc=10, but got {assignment!r}")
    if text.strip()[:1] + text.strip()[-1:] in ("[]", "{}") and not Path(text).exists():
        reader = _Reader(f"--set {key}", lines=False)
        return key.strip(), reader.value(reader.compose(text))
    return key.strip(), text


def _decode(raw: bytes, path: Path) -> str:
    encoding = next((name for mark, name in _MARKS if raw.startswith(mark)), "utf-8-sig")
    if encoding == "utf-8-sig" and b"\0" in raw[:2]:  # UTF-16 with no byte-order mark
        encoding = "utf-16-be" if raw[0] == 0 else "utf-16-le"
    try:
        return raw.decode(encoding)
    except UnicodeDecodeError as error:
        line = raw[: error.start].count(b"\n") + 1
        raise RedistillError(f"{path}, line {line}: the text is not UTF-8. Save the file as UTF-8.") from None


class _Reader:
    def __init__(self, name: str, lines: bool) -> None:
        self.name = name
        self.lines = lines
        self.nodes = 0

    def at(self, line: int) -> str:
        return f"{self.name}, line {line + 1}" if self.lines else self.name

    def compose(self, text: str) -> Any:
        try:
            return yaml.compose(text, Loader=yaml.BaseLoader)
        except yaml.MarkedYAMLError as error:
            line = error.problem_mark.line if error.problem_mark else 0
            problem = ", ".join(part for part in (error.context, error.problem) if part)
            if "'\\t'" in problem:
                problem = "YAML allows no tab here. Use spaces"
            elif "'`'" in problem:
                problem = "a backtick is not YAML. Remove the Markdown fence"
            elif "escape" in problem:
                problem += ". Put a path with backslashes in single quotes"
            raise RedistillError(f"{self.at(line)}: {problem}") from None
        except (yaml.YAMLError, ValueError, OverflowError) as error:
            raise RedistillError(f"{self.name} is not YAML: {str(error).splitlines()[0]}") from None
        except RecursionError:
            raise RedistillError(f"{self.name} is nested too deeply to be a recipe") from None

    def entries(self, root: yaml.MappingNode) -> dict[str, Entry]:
        found: dict[str, Entry] = {}
        for name, line, node in self.pairs(root, 0):
            inner = self.pairs(node, 1) if isinstance(node, yaml.MappingNode) else None
            members = [(name, line, node)] if inner is None else [(f"{name}.{k}", at, n) for k, at, n in inner]
            for key, at, member in members:
                if key in found:
                    raise RedistillError(f"{self.at(at)}: {key} is given twice. Keep one.")
                found[key] = Entry(self.value(member), self.at(at))
        return found

    def pairs(self, node: yaml.MappingNode, depth: int) -> list[tuple[str, int, yaml.Node]]:
        self.check(node, depth)
        pairs: dict[str, tuple[str, int, yaml.Node]] = {}
        for key, value in node.value:
            self.check(key, depth)
            line = key.start_mark.line
            if not isinstance(key, yaml.ScalarNode):
                raise RedistillError(f"{self.at(line)}: a key must be a plain name")
            if key.value in pairs:
                raise RedistillError(f"{self.at(line)}: {key.value} is given twice. Keep one.")
            pairs[key.value] = (key.value, line, value)
        return list(pairs.values())

    def value(self, node: yaml.Node, depth: int = 0) -> Any:
        if isinstance(node, yaml.MappingNode):
            return {key: self.value(value, depth + 1) for key, _, value in self.pairs(node, depth)}
        self.check(node, depth)
        if isinstance(node, yaml.SequenceNode):
            return [self.value(item, depth + 1) for item in node.value]
        return node.value

    def check(self, node: yaml.Node, depth: int) -> None:
        self.nodes += 1
        where = self.at(node.start_mark.line)
        if node.tag not in _PLAIN_TAGS:
            raise RedistillError(f"{where}: the tag {node.tag} is not allowed. A recipe holds plain values only.")
        if self.nodes > _MAX_NODES or depth > 4:
            raise RedistillError(f"{where}: too many aliases or nested values for a recipe")

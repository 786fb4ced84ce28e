"""Reads an accelerate YAML as accelerate does, keeping positions."""

from typing import Any

import yaml

from zero3_shim.validate.document import BOM, Document, Entry, Fault, Quirk, Span, check_limits
from zero3_shim.validate.values import KeyPath, quote


def read_yaml(document: Document) -> None:
    try:
        _refuse_past_limits(document.text)
        loader = yaml.SafeLoader(document.text)
        root = loader.get_single_node()
        if root is None:
            raise Fault("the file holds no settings", "Start from `zero3-shim config accelerate`.", Span(0, 0))
        values = _Converter(loader, document).value(root, (), 0)
    except yaml.MarkedYAMLError as error:
        at = error.problem_mark.index if error.problem_mark else 0
        fix = "Indent with spaces only, alike for the keys of one block, and write each setting as `key: value`."
        fix += " The file has a no-break space, which is not one." * ("\xa0" in document.text)
        raise Fault(f"this is not YAML: {error.problem}", fix, Span(at, at + 1)) from None
    except yaml.reader.ReaderError as error:
        raise Fault(f"this is not YAML: {error.reason}", "Delete it.", Span(error.position, error.position)) from None
    if not isinstance(values, dict):
        message = f"the file holds {quote(values)}, where accelerate expects settings"
        raise Fault(message, "Write each setting as `key: value`.", Span(int(document.text.startswith(BOM)), 0))
    document.values = values


def _refuse_past_limits(text: str) -> None:
    """Events come without recursion, so this is safe on a file that would overflow the composer."""
    depth = 0
    for count, event in enumerate(yaml.parse(text, yaml.SafeLoader)):
        depth += isinstance(event, yaml.CollectionStartEvent) - isinstance(event, yaml.CollectionEndEvent)
        check_limits(depth, count)


def _span(node: yaml.Node) -> Span:
    return Span(node.start_mark.index, node.end_mark.index)


class _Converter:
    def __init__(self, loader: yaml.SafeLoader, document: Document) -> None:
        self.loader = loader
        self.document = document
        self.count = 0

    def value(self, node: yaml.Node, path: KeyPath, depth: int) -> Any:
        self.count += 1
        check_limits(depth, self.count)  # again, because aliases multiply values and can form loops
        if isinstance(node, yaml.SequenceNode):
            return [self.value(item, (*path, str(index)), depth + 1) for index, item in enumerate(node.value)]
        if isinstance(node, yaml.MappingNode):
            return self._mapping(node, path, depth + 1)
        try:
            return self.loader.construct_object(node)
        except (ValueError, LookupError, AttributeError):  # how PyYAML refuses 2024-13-45 or `!!int x`
            raise Fault(f"YAML cannot read the value {quote(node.value)}", "Quote it.", _span(node)) from None

    def _mapping(self, node: yaml.MappingNode, path: KeyPath, depth: int) -> dict[str, Any]:
        values: dict[str, Any] = {}
        merged: dict[str, Any] = {}
        for key_node, value_node in node.value:
            if key_node.tag.endswith(":merge"):
                blocks = value_node.value if isinstance(value_node, yaml.SequenceNode) else [value_node]
                for block in (self.value(item, path, depth) for item in blocks):
                    merged = block | merged if isinstance(block, dict) else merged
                continue
            key = str(self.value(key_node, path, depth))
            if key in values:
                self.document.quirks.append(Quirk("duplicate", _span(key_node), (*path, key)))
            values[key] = self.value(value_node, (*path, key), depth)
            self.document.entries[(*path, key)] = Entry(_span(key_node), _span(value_node))
        return merged | values

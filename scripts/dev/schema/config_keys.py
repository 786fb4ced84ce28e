"""Finds the config keys that one DeepSpeed release reads, by following the config dict through its parser."""

import ast
from dataclasses import dataclass, field
from typing import Any

from release_source import Definition, Module, Source, methods

KeyPath = tuple[str, ...]
Spec = dict[str, Any]  # the fields of zero3_shim.validate.schema.Key

_TYPES = {"bool": "bool", "int": "int", "float": "float", "str": "str", "Path": "str", "list": "list", "List": "list"}
_BOUNDS = ("ge", "gt", "le", "lt")


@dataclass(frozen=True)
class Part:
    """Stands for the part of the user's config at any of these paths."""

    paths: frozenset[KeyPath]


@dataclass
class Scope:
    module: Module
    owner: ast.ClassDef | None = None
    names: dict[str, Any] = field(default_factory=dict)
    result: Any = ...


def _either(known: Any, new: Any) -> Any:
    """Branches are not told apart, so a name that may hold a part of the config is taken to hold it."""
    if isinstance(known, Part):
        return Part(known.paths | new.paths) if isinstance(new, Part) else known
    return new


class KeyFinder:
    def __init__(self, source: Source) -> None:
        self.keys: dict[KeyPath, Spec] = {(): {"type": "object"}}
        self._active: list[ast.AST] = []
        config = source.module("deepspeed/runtime/config")
        package = source.module("deepspeed")
        assert config and package
        root = Part(frozenset({()}))
        parser = config.find("DeepSpeedConfig")
        assert parser and isinstance(parser.node, ast.ClassDef)
        for method in methods(parser.node).values():
            self._run(method, Scope(config, names={"param_dict": root, "self._param_dict": root}))
        initialize = package.find("initialize")
        assert initialize
        self._run(initialize.node, Scope(package, names={"config": root}), follow_calls=False)
        self._add_refusals(config, "_REMOVED_TOP_LEVEL_CONFIG_KEYS", ())
        self._add_refusals(config, "_REMOVED_ZERO_CONFIG_KEYS", ("zero_optimization",))
        del self.keys[()]

    def _add_refusals(self, config: Module, table: str, parent: KeyPath) -> None:
        found = config.find(table)
        for key in found.node.keys if found and isinstance(found.node, ast.Dict) else ():
            self.keys[(*parent, config.constant(key))] = {"refused": True}

    def _run(self, node: ast.AST, scope: Scope, follow_calls: bool = True) -> None:
        match node:
            case ast.Assign([target], value):
                name = ast.unparse(target)
                scope.names[name] = _either(scope.names.get(name), self._value(value, scope, follow_calls))
            case ast.Return(ast.expr() as value):
                scope.result = _either(scope.result, self._value(value, scope, follow_calls))
            case ast.For(ast.Name(name), items, body) if isinstance(values := self._value(items, scope), list):
                for scope.names[name] in values:
                    for statement in body:
                        self._run(statement, scope, follow_calls)
            case ast.expr():
                self._value(node, scope, follow_calls)
            case _:
                for child in ast.iter_child_nodes(node):
                    self._run(child, scope, follow_calls)

    def _value(self, node: ast.expr, scope: Scope, follow_calls: bool = True) -> Any:
        def value(child: ast.expr) -> Any:
            return self._value(child, scope, follow_calls)

        match node:
            case ast.Name() | ast.Attribute() if ast.unparse(node) in scope.names:
                return scope.names[ast.unparse(node)]
            case ast.Name() | ast.Constant() | ast.List() | ast.Tuple() if (
                constant := scope.module.constant(node)
            ) is not ... and not (isinstance(constant, list) and ... in constant):
                return constant
            case ast.Subscript(block, key, ast.Load()):
                return self._read(value(block), value(key))
            case ast.Compare(key, [ast.In() | ast.NotIn()], [block]):
                self._read(value(block), value(key))
                return ...
            case ast.Call(ast.Attribute(block, "get" | "pop"), [key, *default]):
                return self._read(value(block), value(key), value(default[0]) if default else ...)
            case ast.Call(ast.Attribute(block, "keys")):
                return value(block)
            case ast.Call(ast.Attribute(block, "items")) | ast.Call(
                ast.Attribute(ast.Name("copy"), _) | ast.Name("dict"), [block]
            ):
                whole = value(block)  # taken whole, so any key in it may be read later
                for path in whole.paths - {()} if isinstance(whole, Part) else ():
                    self.keys[path].update(type="object", open=True)
                return whole
            case ast.DictComp(ast.Name(name), item, [ast.comprehension(ast.Name(), items)]) if isinstance(
                names := value(items), list
            ):
                parts = {}
                for scope.names[name] in names:
                    parts[scope.names[name]] = value(item)
                return parts
            case ast.Call(callee, arguments, keywords) if follow_calls:
                named = {keyword.arg: value(keyword.value) for keyword in keywords}
                value(callee)
                return self._call(callee, [value(argument) for argument in arguments], named, scope)
        result = ...
        for child in ast.iter_child_nodes(node):
            if isinstance(child, ast.expr):
                result = _either(result, value(child))
        return result if isinstance(node, ast.IfExp | ast.BoolOp) else ...

    def _read(self, block: Any, key: Any, default: Any = ...) -> Any:
        if not isinstance(block, Part) or not isinstance(key, str):
            return ...
        for parent in block.paths:
            self.keys[parent]["type"] = "object"
            spec = self.keys.setdefault((*parent, key), {})
            # A key that no model describes has only its default to go by, and 0 may well stand for a float.
            if isinstance(default, bool | int | float) and "checked" not in spec:
                spec.setdefault("type", "bool" if isinstance(default, bool) else "float")
        return Part(frozenset((*parent, key) for parent in block.paths))

    def _call(self, callee: ast.expr, arguments: list[Any], named: dict[str | None, Any], scope: Scope) -> Any:
        if not any(isinstance(argument, Part | dict) for argument in [*arguments, *named.values()]):
            return ...
        match callee:
            case ast.Attribute(ast.Name("self"), name) if scope.owner and name in methods(scope.owner):
                return self._enter(
                    methods(scope.owner)[name], Scope(scope.module, scope.owner), [..., *arguments], named
                )
            case ast.Name(name) if found := scope.module.find(name):
                if isinstance(found.node, ast.FunctionDef):
                    return self._enter(found.node, Scope(found.module), arguments, named)
                if _is_model(found):
                    self._apply_model(found, named.get(None))
                elif isinstance(found.node, ast.ClassDef) and "__init__" in methods(found.node):
                    constructor = methods(found.node)["__init__"]
                    self._enter(constructor, Scope(found.module, found.node), [..., *arguments], named)
        return ...

    def _enter(self, function: ast.FunctionDef, scope: Scope, arguments: list[Any], named: dict[Any, Any]) -> Any:
        if function in self._active:
            return ...
        names = [parameter.arg for parameter in function.args.args]
        defaults = map(scope.module.constant, reversed(function.args.defaults))
        scope.names = dict(zip(reversed(names), defaults, strict=False))
        scope.names |= dict(zip(names, arguments, strict=False)) | named
        self._active.append(function)
        self._run(function, scope)
        self._active.pop()
        return scope.result

    def _apply_model(self, model: Definition, unpacked: Any) -> None:
        if isinstance(unpacked, Part):
            for path in unpacked.paths:
                self.keys.update(_model_keys(model, path, self.keys[path]))
        elif isinstance(unpacked, dict):  # a model of several top-level blocks, each under its own name
            self.keys.update({path: spec for path, spec in _model_keys(model, (), {}).items() if path})


def _is_model(found: Definition) -> bool:
    """Whether this is a pydantic model that refuses unknown keys."""
    return isinstance(found.node, ast.ClassDef) and "DeepSpeedConfigModel" in map(ast.unparse, found.node.bases)


def _model_keys(model: Definition, path: KeyPath, own: Spec) -> dict[KeyPath, Spec]:
    assert isinstance(model.node, ast.ClassDef)
    module = model.module
    keys = {path: {**{name: value for name, value in own.items() if name != "open"}, "type": "object", "strict": True}}
    for node in model.node.body:
        if not isinstance(node, ast.AnnAssign):
            continue
        name = ast.unparse(node.target)
        default, options = _field_options(node.value)
        spec, nested = _annotation(module, node.annotation)
        spec["checked"] = True
        if module.constant(default) is None:
            spec["nullable"] = True
        spec.update({bound: module.constant(options[bound]) for bound in _BOUNDS if bound in options})
        if "deprecated" in options:
            spec["deprecated"] = True
            if "new_param" in options and "set_new_param" not in options:
                spec["same_as"] = module.constant(options["new_param"])
        spellings = {name: spec}
        if "alias" in options:
            spellings[module.constant(options["alias"])] = {**spec, "same_as": name}
        for spelling, spelt in spellings.items():
            keys.update(_model_keys(nested, (*path, spelling), spelt) if nested else {(*path, spelling): spelt})
    return keys


def _field_options(value: ast.expr | None) -> tuple[ast.expr | None, dict[Any, ast.expr]]:
    """A field's default, and the options of its `Field(...)` in either pydantic 1's or pydantic 2's spelling."""
    if not isinstance(value, ast.Call) or ast.unparse(value.func) != "Field":
        return value, {}
    options = {keyword.arg: keyword.value for keyword in value.keywords}
    if isinstance(extra := options.get("json_schema_extra"), ast.Dict):
        options.update({ast.literal_eval(key): item for key, item in zip(extra.keys, extra.values, strict=True) if key})
    return (value.args[0] if value.args else options.get("default")), options


def _annotation(module: Module, node: ast.AST) -> tuple[Spec, Definition | None]:
    """What a type annotation says of a value, and the nested model that it names, if any."""
    match node:
        case ast.Subscript(ast.Name("Optional"), inner):
            spec, nested = _annotation(module, inner)
            return {**spec, "nullable": True}, nested
        case ast.Subscript(ast.Name("Literal"), choices):
            values = module.constant(choices)
            return {"choices": values if isinstance(values, list) else [values]}, None
        case ast.Name("dict" | "Dict") | ast.Subscript(ast.Name("dict" | "Dict")):
            return {"type": "object", "open": True}, None
        case ast.Name(name) | ast.Subscript(ast.Name(name)) if name in _TYPES:
            return {"type": _TYPES[name]}, None
        case ast.Name(name) if (found := module.find(name)) and isinstance(found.node, ast.ClassDef):
            if _is_model(found):
                return {}, found
            members = [found.module.constant(item.value) for item in found.node.body if isinstance(item, ast.Assign)]
            if "Enum" in map(ast.unparse, found.node.bases) and all(isinstance(item, str | int) for item in members):
                return {"choices": list(dict.fromkeys(members))}, None
    return {}, None

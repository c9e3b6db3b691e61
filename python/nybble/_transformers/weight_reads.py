"""Finds the layers whose `weight` a model's own code reads, as T5 does for its type and Mamba for its values.

Ours is a blob of bytes, so such a layer must stay ordinary. Running the model would miss the branches that it did
not take, so this reads the source.
"""

from __future__ import annotations

import ast
import functools
import inspect
import re
import textwrap
from collections.abc import Iterator
from types import CodeType, FunctionType
from typing import Any

import torch
import transformers

_HARMLESS = {"device", "is_cuda", "is_cpu", "is_meta", "requires_grad"}
_ANY_CHILD = r"\.[^.]+"


def layers_with_read_weights(model: torch.nn.Module) -> set[str]:
    found = set()
    for name, module in model.named_modules():
        kind: type = type(module)
        if module._modules and (pattern := _read_by(kind)):
            paths = [path for path, _ in module.named_modules() if path and pattern.fullmatch(f".{path}")]
            found |= {f"{name}.{path}".removeprefix(".") for path in paths}
    return found


@functools.cache
def _read_by(kind: type) -> re.Pattern[str] | None:
    """Matches paths from a module of this class, such as `.mlp.wo`."""
    methods = list(_methods(kind))
    helpers = {_function(one.__globals__.get(name)) for one in methods for name in _names(one.__code__)}
    readers = [one for one in (*methods, *helpers) if one is not None and "weight" in _names(one.__code__)]
    paths = {path for one in readers for path in _owners_of_weights(one)}
    if None in paths:
        # Some variable's weight is read. That may be any layer that the class hands on, and does not just call.
        paths |= {f"{path}({_ANY_CHILD})?" for one in methods for path in _handed_on(one)}
    return re.compile("|".join(sorted(known))) if (known := {path for path in paths if path}) else None


def _methods(kind: type) -> Iterator[FunctionType]:
    general = (*transformers.PreTrainedModel.__mro__, *transformers.GenerationMixin.__mro__)
    for owner in (one for one in kind.__mro__ if one not in general):
        for name, member in vars(owner).items():
            if not re.search("(^|_)(init|reset|tie|resize)", name) and (function := _function(member)):
                yield function


def _function(member: Any) -> FunctionType | None:
    if isinstance(member, (property, staticmethod, classmethod)):
        member = member.fget if isinstance(member, property) else member.__func__
    member = inspect.unwrap(member) if isinstance(member, FunctionType) else None
    return member if isinstance(member, FunctionType) else None


def _names(code: CodeType) -> set[str]:
    """With its texts, which may be names for `getattr`."""
    inner = [_names(one) for one in code.co_consts if isinstance(one, CodeType)]
    return {*code.co_names, *(one for one in code.co_consts if isinstance(one, str))}.union(*inner)


def _nodes(function: FunctionType) -> Iterator[tuple[ast.AST, ast.AST]]:
    """Each node, and its parent."""
    try:
        tree = ast.parse("if True:\n" + textwrap.indent(inspect.getsource(function), " "))
    except (OSError, SyntaxError):  # typed at a prompt, or a lambda in the middle of a statement
        return iter(())
    return ((child, parent) for parent in ast.walk(tree) for child in ast.iter_child_nodes(parent))


def _owners_of_weights(function: FunctionType) -> Iterator[str | None]:
    knows_quantizers = "_is_quantized" in _names(function.__code__)
    for node, parent in _nodes(function):
        match node:
            case ast.Attribute(owner, "weight") | ast.Call(ast.Name("getattr"), [owner, ast.Constant("weight"), *_]):
                use = parent.attr if isinstance(parent, ast.Attribute) else None
                if use not in _HARMLESS and not (use == "dtype" and knows_quantizers):
                    yield _path(owner)


def _handed_on(function: FunctionType) -> Iterator[str]:
    for node, parent in _nodes(function):
        is_used_here = isinstance(parent, (ast.Attribute, ast.Compare)) or node is getattr(parent, "func", None)
        if isinstance(node, (ast.Attribute, ast.Subscript)) and not is_used_here and (path := _path(node)):
            yield path


def _path(node: ast.AST) -> str | None:
    """A pattern; None for what could be anything."""
    match node:
        case ast.Name("self"):
            return ""
        case ast.Attribute(owner, name):
            return rf"{'.*' if (path := _path(owner)) is None else path}\.{name}"
        case ast.Subscript(owner, index) if (path := _path(owner)) is not None:
            return path + (rf"\.{re.escape(str(index.value))}" if isinstance(index, ast.Constant) else _ANY_CHILD)
    return None

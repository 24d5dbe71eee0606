"""The suite runs on a later Python than the oldest that we support."""

import ast
from pathlib import Path

import stepscope


def test_no_field_has_a_quoted_name_inside_a_builtin_generic():
    """Python 3.10 leaves the name in `list["Flame"]` as text, which msgspec refuses."""
    found = [
        f"{path.name}:{field.lineno}"
        for path in Path(stepscope.__file__).parent.rglob("*.py")
        for kind in ast.walk(ast.parse(path.read_bytes()))
        if isinstance(kind, ast.ClassDef)
        for field in kind.body
        if isinstance(field, ast.AnnAssign)
        for node in ast.walk(field.annotation)
        if isinstance(node, ast.Subscript) and ast.unparse(node.value) in ("list", "dict", "tuple")
        for argument in getattr(node.slice, "elts", [node.slice])
        if isinstance(getattr(argument, "value", None), str)
    ]
    assert found == []

"""A call flows down the folders, and nothing imports upwards."""

import ast
from pathlib import Path

import pytest

import flagpool

PACKAGE = Path(flagpool.__file__).parent
LAYERS = [
    "top",
    "_torch",
    "_runtime",
    "_ops",
    "_schedule",
    "_lowering",
    "_kernels",
    "_problem",
    "_environment",
    "_internals",
    "_autostart",
]
WITHOUT_TORCH = ("_schedule", "_lowering", "_kernels", "_problem", "_autostart")


def layer(name):
    return LAYERS.index(name) if name in LAYERS else 0


def imports(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name.split(".") for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from ([*node.module.split("."), alias.name] for alias in node.names)


@pytest.mark.parametrize("name", LAYERS[1:])
def test_imports_only_go_down(name):
    paths = [*PACKAGE.glob(f"{name}/**/*.py"), *PACKAGE.glob(f"{name}.py")]
    assert paths
    for path in paths:
        for package, *inside in imports(path):
            assert package != "flagpool" or name == "_autostart" or layer(inside[0]) >= layer(name), (
                f"{path} imports {inside}"
            )
            assert package != "torch" or name not in WITHOUT_TORCH, path


def test_no_kernel_names_any():
    """On Python 3.10 `typing.Any` can be called, so Triton 3.5 would refuse to compile any kernel."""
    for path in set(PACKAGE.glob("_kernels/**/*.py")) - {PACKAGE / "_kernels/spec.py"}:
        for function in ast.walk(ast.parse(path.read_text())):
            if isinstance(function, ast.FunctionDef) and function.decorator_list:
                assert "Any" not in {node.id for node in ast.walk(function) if isinstance(node, ast.Name)}, path

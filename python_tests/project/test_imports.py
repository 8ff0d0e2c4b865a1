"""The import graph is layered, and slow modules are imported lazily."""

import ast
import subprocess
import sys
from pathlib import Path

import pytest

import lagkernels

ROOT = Path(lagkernels.__file__).parent
# The packages that each package may import, and transitively their dependencies.
DIRECT_DEPENDENCIES = {
    "utils": [],
    "data": ["utils"],
    "ops": ["_native", "utils"],
    "reference": ["ops"],
    "nn": ["ops"],
    "models": ["nn"],
    "integrations": ["forecaster"],
    "training": ["models", "data"],
    "diagnostics": ["models", "data"],
    "reproduction": ["training"],
    "forecaster": ["training"],
    "cli": ["forecaster", "diagnostics", "reproduction"],
}
SOURCE_FILES = {
    path.stem: [*path.rglob("*.py")] if path.is_dir() else [path]
    for path in (*ROOT.glob("[!_]*.py"), *(init.parent for init in ROOT.glob("*/__init__.py")))
}


def get_allowed_imports(package):
    return {package}.union(*map(get_allowed_imports, DIRECT_DEPENDENCIES.get(package, ())))


def find_imported_packages(path):
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import | ast.ImportFrom):
            assert not getattr(node, "level", 0), f"{path} has a relative import"
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            names = [(prefix + alias.name).split(".") for alias in node.names]
            yield from (name[1] for name in names if name[0] == "lagkernels" and name[1:])


def test_layer_table_lists_every_package():
    assert SOURCE_FILES.keys() == DIRECT_DEPENDENCIES.keys()
    assert "ops" in find_imported_packages(ROOT / "nn/lag.py")


@pytest.mark.parametrize("package", DIRECT_DEPENDENCIES)
def test_package_imports_only_lower_layers(package):
    imports = {
        (path, name) for path in SOURCE_FILES[package] for name in find_imported_packages(path)
    }
    assert not {(path, name) for path, name in imports if name not in get_allowed_imports(package)}


@pytest.mark.parametrize(
    ("code", "forbidden_modules"),
    [
        (
            "from lagkernels.cli import app\n"
            "for command in [], ['backtest']: app([*command, '--help'], standalone_mode=False)",
            {"torch", "numpy", "pandas", "narwhals", "polars", "sktime"},
        ),
        (
            "import lagkernels, torch\nlagkernels.models.LagNet(4, 2, 1)(torch.ones(1, 4, 1))",
            {"pandas", "matplotlib", "typer", "narwhals", "polars", "sktime"},
        ),
        (
            "import lagkernels, pyarrow\ntable = pyarrow.table({'y': [1.5] * 9})\n"
            "lagkernels.Forecaster('theta', horizon=1).fit(table).predict()",
            {"polars", "sktime"},
        ),
        (
            "from lagkernels import data, training\n"
            "training.evaluate(data.generated(40), 'lagnet', 2, lookback=4, device='cpu')",
            {"torch._dynamo", "sympy"},
        ),
    ],
    ids=["help", "model", "arrow", "training"],
)
def test_entry_point_does_not_import_slow_modules(code, forbidden_modules):
    command = [sys.executable, "-c", f"{code}\nimport sys; print(*sys.modules)"]
    output = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    assert not forbidden_modules & set(output.splitlines()[-1].split())

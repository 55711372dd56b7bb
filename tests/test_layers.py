"""Imports point one way, as the table in docs/how-it-works.md says."""

import ast
from graphlib import TopologicalSorter
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
MODULES = {
    ".".join(file.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): file
    for file in (ROOT / "polytorch").rglob("*.py")
}
LAYERS = ["cli", "experiment", "top", "report", "analysis", "solvers", "model", "data", "kernels", "base"]
PLACED = {"__main__": "cli"} | dict.fromkeys(["settings", "errors", "threads", "host", "atomic"], "base")


def layer(module):
    name = module.split(".")[1]
    return LAYERS.index(name if name in LAYERS else PLACED.get(name, "top"))


def imported(node, with_lazy):
    """The package's modules that this code imports when it runs, so not those that only annotations need."""
    match node:
        case ast.If(test=ast.Name("TYPE_CHECKING")):
            return set()
        case ast.ImportFrom(is_lazy=1) if not with_lazy:
            return set()
        case ast.Import(names):
            return {each.name for each in names} & MODULES.keys()
        case ast.ImportFrom(module, names):
            paths = [f"{module}.{each.name}" for each in names]
            return {path if path in MODULES else module for path in paths} & MODULES.keys()
    return set().union(*(imported(child, with_lazy) for child in ast.iter_child_nodes(node)))


def imports(with_lazy):
    return {name: imported(ast.parse(file.read_bytes()), with_lazy) for name, file in MODULES.items()}


def test_no_module_imports_from_a_layer_above():
    edges = [(user, used) for user, all_used in imports(True).items() for used in all_used]
    assert ("polytorch.result", "polytorch.storage") in edges  # a lazy one
    assert [edge for edge in edges if "polytorch" not in edge and layer(edge[0]) > layer(edge[1])] == []
    # The root's names lead to every layer, so only the highest may use them.
    assert {layer(user) for user, used in edges if used == "polytorch"} <= {LAYERS.index("cli")}


def test_modules_load_without_a_cycle():
    assert set(TopologicalSorter(imports(False)).static_order()) == MODULES.keys()

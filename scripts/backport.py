"""Copy the source for Python 3.12, to test and time it on a GPU machine whose image has nothing newer.

python scripts/backport.py FOLDER
"""

import ast
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
ON_FIRST_USE = """
def __getattr__(name):
    if name not in {modules}:
        raise AttributeError(name)
    return getattr(__import__("importlib").import_module({modules}[name]), name)
"""


def backported(source: str) -> str:
    """A lazy name is looked up where it is used, and annotations are left unevaluated."""
    tree = ast.parse(source)
    lazy = [node for node in tree.body if isinstance(node, ast.ImportFrom) and node.is_lazy]
    modules = {alias.name: node.module for node in lazy for alias in node.names}
    tree.body = [node for node in tree.body if node not in lazy]
    for function in [node for node in ast.walk(tree) if isinstance(node, ast.FunctionDef)]:
        function.body = [_Rewriter(modules).visit(statement) for statement in function.body]
    tree.body.insert(bool(ast.get_docstring(tree)), ast.parse("from __future__ import annotations").body[0])
    return ast.unparse(tree) + ON_FIRST_USE.format(modules=modules) * bool(modules)


class _Rewriter(ast.NodeTransformer):
    def __init__(self, modules: dict[str, str | None]) -> None:
        self._modules = modules

    def visit_Call(self, node: ast.Call) -> ast.AST:
        if ast.unparse(node.func).rpartition(".")[2] == "map":
            node.keywords.clear()  # `strict` and `buffersize` are new; a pool then reads all ahead
        return self.generic_visit(node)

    def visit_Name(self, node: ast.Name) -> ast.expr:
        return ast.parse(f"__getattr__({node.id!r})", mode="eval").body if node.id in self._modules else node


if __name__ == "__main__":
    for folder in ("polytorch", "scripts", "tests"):
        for file in (ROOT / folder).rglob("*.py"):
            copy = Path(sys.argv[1], file.relative_to(ROOT))
            copy.parent.mkdir(parents=True, exist_ok=True)
            copy.write_text(backported(file.read_text()))
    (ROOT / "pyproject.toml").copy_into(sys.argv[1])

"""The source's folders form layers: none imports, even for its types, one that imports it."""

import ast

import networkx as nx

from support import ROOT


def modules():
    for root, package in (("ckdsl", "ckdsl"), ("backends", "ckdsl.backends")):
        for path in (ROOT / root).rglob("*.py"):
            parts = path.relative_to(ROOT / root).with_suffix("").parts
            yield ".".join([package, *parts]).removesuffix(".__init__"), path


def test_no_cycle_joins_two_folders():
    paths = dict(modules()) | {f"ckdsl.{name}": ROOT / name / "__init__.py" for name in ("grammar", "kernels")}

    def layer(name):
        """Each module at the package's top is a layer of its own."""
        return name if paths[name].parent == ROOT / "ckdsl" else str(paths[name].parent.relative_to(ROOT))

    graph = nx.DiGraph()
    for name, path in paths.items():
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            imported = [alias.name for alias in node.names] if isinstance(node, ast.Import) else []
            if isinstance(node, ast.ImportFrom):
                whole = (f"{node.module}.{alias.name}" for alias in node.names)
                imported = [each if each in paths else node.module for each in whole]
            graph.add_edges_from((layer(name), layer(other)) for other in imported if other in paths)
    assert len(graph) > 20
    assert [group for group in nx.strongly_connected_components(graph) if len(group) > 1] == []

"""The import layers of pyproject.toml."""

import sys
from graphlib import TopologicalSorter
from pathlib import Path

import grimp
from helpers import ROOT, finish, start


def test_imports_point_down_the_layers():
    linter = Path(sys.executable).with_name("lint-imports")
    output = finish(start([linter, "--config", ROOT / "pyproject.toml", "--no-cache"]))
    assert "1 kept, 0 broken" in output


def test_no_modules_import_each_other_in_a_cycle():
    graph = grimp.build_graph("oidet", exclude_type_checking_imports=True, cache_dir=None)
    imports = {name: graph.find_modules_directly_imported_by(name) for name in graph.modules}
    order = list(TopologicalSorter(imports).static_order())  # raises on a cycle, and names it
    assert order.index("oidet.training.data") < order.index("oidet.training.module")

"""import-linter holds the order of the packages. This holds what it cannot state: no module is in a circle."""

import graphlib

import grimp


def test_no_module_imports_one_that_leads_back_to_it():
    graph = grimp.build_graph("marin", "data_browser", cache_dir=None)
    imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
    assert len(list(graphlib.TopologicalSorter(imports).static_order())) == len(imports)

"""No module of the package imports itself through others, even for type checking only."""

import grimp
import networkx


def cycles(imports):
    components = networkx.strongly_connected_components(networkx.DiGraph(list(imports)))
    return sorted(sorted(component) for component in components if len(component) > 1)


def imports_of(package):
    graph = grimp.build_graph("commsan", cache_dir=None)
    modules = {package, *graph.find_descendants(package)}
    return [(m, to) for m in modules for to in graph.find_modules_directly_imported_by(m) & modules]


def test_modules_form_no_cycle():
    assert cycles(imports_of("commsan")) == []


def test_the_recorders_subpackages_form_no_cycle():
    parts = [[name.split(".")[2] for name in pair] for pair in imports_of("commsan.recorder")]

    assert len(parts) > 100
    assert cycles(map(tuple, parts)) == []

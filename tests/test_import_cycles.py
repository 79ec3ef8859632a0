import grimp

LARGEST_CYCLE = 3


def large_cycles(graph):
    """The strongly connected components of more than `LARGEST_CYCLE` modules."""
    reaches = {module: graph.find_upstream_modules(module) for module in graph.modules}
    components = {
        frozenset([module, *(other for other in others if module in reaches[other])])
        for module, others in reaches.items()
    }
    return [sorted(each) for each in components if len(each) > LARGEST_CYCLE]


def test_no_import_cycle_has_more_than_three_files():
    assert large_cycles(grimp.build_graph("jitloom", cache_dir=None)) == []


def test_a_cycle_of_four_would_be_found():
    graph = grimp.ImportGraph()
    for importer, imported in ["ab", "bc", "cd", "da", "de", "ef", "fe"]:
        graph.add_import(importer=importer, imported=imported)
    assert large_cycles(graph) == [list("abcd")]

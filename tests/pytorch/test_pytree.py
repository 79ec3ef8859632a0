"""`utils._pytree`, compared with PyTorch's."""

import dataclasses
import importlib
from collections import OrderedDict, defaultdict, deque, namedtuple

import pytest

from jitloom.torch.utils import _pytree as ours

Pair = namedtuple("Pair", "a b")
NEST = {
    "a": [1, (2, None)],
    "b": OrderedDict(z=3.5),
    "c": Pair(4, "five"),
    "d": defaultdict(list, k=6),
    "e": deque([7], 3),
}


@dataclasses.dataclass
class Record:
    a: list
    b: int | None = None


@pytest.fixture(scope="module")
def theirs():
    pytest.importorskip("torch")
    module = importlib.import_module("torch.utils._pytree")
    for each in (module, ours):
        each._register_namedtuple(Pair, serialized_type_name="Pair")
        each.register_dataclass(Record, serialized_type_name="Record")
    return module


ROWS = """
    t.tree_leaves(x), list(t.tree_iter(x, lambda y: type(y) is list)), t.arg_tree_leaves(1, k=x)
    spec.num_leaves, spec.num_nodes, spec.num_children, spec.context, spec.child(2).type
    spec.unflatten(range(8)), t.tree_unflatten(range(8), spec), t.treespec_pprint(spec)
    t.treespec_dumps(spec), t.treespec_loads(t.treespec_dumps(spec)) == spec
    len({spec, t.tree_structure(x), t.tree_structure([]), t.treespec_leaf(), t.tree_structure(1)})
    [(t.keystr(path), t.key_get(x, path), y) for path, y in t.tree_flatten_with_path(x)[0]]
    t.tree_map_with_path(lambda path, y, z: (len(path), y, z), x, x)
    t.tree_map(max, {"a": 1, "b": 5}, OrderedDict(b=2, a=3))
    t.tree_map_(repr, x) is x, t.tree_map_only_(int, repr, x) is x
    t.tree_map_only(int | float, str, x), t.tree_map_only(lambda y: y is None, str, x)
    t.tree_all(bool, x), t.tree_any(bool, x), t.tree_all_only(int, bool, x)
    t.tree_any_only(bytes, bool, x), t.tree_is_leaf(x), t.tree_is_leaf(None)
    [f(y) for f in (t.is_namedtuple, t.is_namedtuple_class, t.is_structseq) for y in (Pair, x["c"])]
    t._broadcast_to_and_flatten([0, 1], t.tree_structure([(2, 3), 4]))
    t._broadcast_to_and_flatten([0, 1], spec)
    t.tree_map(str, Record([1])), t.keystr(t.tree_leaves_with_path(Record([1]))[0][0])
    t.treespec_dumps(t.tree_structure(Record([1])))
    t.treespec_dict(k=t.treespec_tuple([t.treespec_leaf()])).unflatten([1])
"""
REFUSED = """
    t.tree_unflatten([1], spec)
    t.tree_map(max, [1, 2], [1])
    t.tree_map(max, [1, 2], (1, 2))
    t.tree_map(max, {"a": 1}, {"b": 1})
    t.register_pytree_node(list, None, None)
    t.treespec_dumps(spec, 7)
"""


def evaluated(expression, module):
    return eval(
        expression, globals() | {"t": module, "x": NEST, "spec": module.tree_structure(NEST)}
    )


@pytest.mark.parametrize("expression", [row.strip() for row in ROWS.strip().splitlines()])
def test_it_agrees(expression, theirs):
    assert repr(evaluated(expression, ours)) == repr(evaluated(expression, theirs))


@pytest.mark.parametrize("expression", [row.strip() for row in REFUSED.strip().splitlines()])
def test_it_is_refused(expression, theirs):
    for module in (theirs, ours):
        with pytest.raises(ValueError, match=r"\w"):
            evaluated(expression, module)


def test_it_has_every_public_name(theirs):
    assert [name for name in theirs.__all__ if not hasattr(ours, name)] == []

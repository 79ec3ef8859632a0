"""Pytrees: nested containers. Private in PyTorch too, but many libraries import it."""

from __future__ import annotations

import dataclasses
import importlib
import json
from collections import OrderedDict, defaultdict, deque, namedtuple
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial, wraps
from types import UnionType
from typing import Any, NamedTuple, TypeAlias

from jitloom._engine.purity import impure
from jitloom.torch._compat.absent import absent
from jitloom.torch.return_types import _Result

PyTree: TypeAlias = Any
Context: TypeAlias = Any
DumpableContext: TypeAlias = Any
KeyEntry: TypeAlias = Any
KeyPath: TypeAlias = tuple[KeyEntry, ...]
IsLeaf: TypeAlias = Callable[[Any], bool] | None
Function: TypeAlias = Callable[..., Any]
FlattenFn = FlattenFunc = FlattenWithKeysFn = FlattenWithKeysFunc = Function
UnflattenFn = UnflattenFunc = ToDumpableContextFn = FromDumpableContextFn = Function

# Key paths


@dataclass(frozen=True)
class SequenceKey:
    idx: int

    def __str__(self) -> str:
        return f"[{self.idx!r}]"

    def get(self, sequence: Any) -> Any:
        return sequence[self.idx]


@dataclass(frozen=True)
class MappingKey:
    key: Any

    def __str__(self) -> str:
        return f"[{self.key!r}]"

    def get(self, mapping: Any) -> Any:
        return mapping[self.key]


@dataclass(frozen=True)
class GetAttrKey:
    name: str

    def __str__(self) -> str:
        return f".{self.name}"

    def get(self, obj: Any) -> Any:
        return getattr(obj, self.name)


def keystr(kp: KeyPath) -> str:
    return "".join(map(str, kp))


def key_get(obj: Any, kp: KeyPath) -> Any:
    for key in kp:
        obj = key.get(obj)
    return obj


# The kinds of container


class NodeDef(NamedTuple):
    type: Any
    flatten_fn: Function
    unflatten_fn: Function
    flatten_with_keys_fn: Function | None


class _Serialized(NamedTuple):
    name: str
    dump: Function = json.dumps
    load: Function = json.loads


SUPPORTED_NODES: dict[Any, NodeDef] = {}
SUPPORTED_SERIALIZED_TYPES: dict[Any, _Serialized] = {}


def register_pytree_node(
    cls: Any,
    flatten_fn: Function,
    unflatten_fn: Function,
    *,
    serialized_type_name: str | None = None,
    to_dumpable_context: Function | None = None,
    from_dumpable_context: Function | None = None,
    flatten_with_keys_fn: Function | None = None,
) -> None:
    if cls in SUPPORTED_NODES:
        raise ValueError(f"{cls} is already registered as a pytree node.")
    if (to_dumpable_context is None) != (from_dumpable_context is None):
        raise ValueError("Give both to_dumpable_context and from_dumpable_context, or neither.")
    SUPPORTED_NODES[cls] = NodeDef(cls, flatten_fn, unflatten_fn, flatten_with_keys_fn)
    if serialized_type_name is not None:
        conversions = filter(None, (to_dumpable_context, from_dumpable_context))
        SUPPORTED_SERIALIZED_TYPES[cls] = _Serialized(serialized_type_name, *conversions)


def _register_pytree_node(cls: Any, *functions: Any, **options: Any) -> None:
    """The older form, which replaces an earlier registration."""
    _deregister_pytree_node(cls)
    register_pytree_node(cls, *functions, **options)


_private_register_pytree_node = _register_pytree_node


def _deregister_pytree_node(cls: Any) -> None:
    SUPPORTED_NODES.pop(cls, None)
    SUPPORTED_SERIALIZED_TYPES.pop(cls, None)


def _register_namedtuple(cls: type, *, serialized_type_name: str) -> None:
    """Every named tuple is a node already. This names one for `treespec_dumps`."""
    SUPPORTED_SERIALIZED_TYPES[cls] = _Serialized(serialized_type_name)


def _keyed(flatten: Function, keys: Function) -> Function:
    """A `flatten_with_keys_fn`, given the keys of a container and its context."""

    def flatten_with_keys(tree: PyTree) -> tuple[list[Any], Context]:
        children, context = flatten(tree)
        return list(zip(keys(tree, context), children, strict=True)), context

    return flatten_with_keys


def register_dataclass(
    cls: type,
    *,
    field_names: list[str] | None = None,
    drop_field_names: list[str] | None = None,
    serialized_type_name: str | None = None,
) -> None:
    """The children are the fields that are not None. The dropped fields must be None."""
    dropped = drop_field_names or []
    if dataclasses.is_dataclass(cls):
        declared = [each.name for each in dataclasses.fields(cls) if each.init]
        if field_names is not None and {*field_names, *dropped} != set(declared):
            raise ValueError(f"The names must cover just the fields of {cls.__name__}: {declared}.")
        field_names = [name for name in field_names or declared if name not in dropped]
    elif field_names is None:
        raise ValueError(f"{cls.__name__} is not a dataclass, so it needs field_names.")

    def flatten(obj: Any) -> tuple[list[Any], Context]:
        present = [name for name in field_names if getattr(obj, name) is not None]
        missing = [name for name in field_names if name not in present]
        return [getattr(obj, name) for name in present], [present, missing + dropped]

    register_pytree_node(
        cls,
        flatten,
        lambda items, names: cls(**_dict_unflatten(items, names[0]), **dict.fromkeys(names[1])),
        serialized_type_name=serialized_type_name,
        flatten_with_keys_fn=_keyed(flatten, lambda _, names: map(GetAttrKey, names[0])),
    )


@dataclass(frozen=True)
class ConstantNode:
    value: Any


def register_constant(cls: type) -> None:
    """Its instances are part of the structure, and have no leaves."""
    if cls.__eq__ is object.__eq__ or cls.__hash__ is None:  # type: ignore[comparison-overlap]
        raise TypeError(f"A constant needs an __eq__ and a __hash__, which {cls.__name__} lacks.")

    def flatten(x: Any) -> tuple[list[Any], Context]:
        return [], ConstantNode(x)

    register_pytree_node(cls, flatten, lambda _, node: node.value, flatten_with_keys_fn=flatten)


def _list_flatten(sequence: Any) -> tuple[list[Any], Context]:
    return list(sequence), None


def _list_unflatten(values: Iterable[Any], context: Context) -> list[Any]:
    return list(values)


def _tuple_unflatten(values: Iterable[Any], context: Context) -> tuple[Any, ...]:
    return tuple(values)


def _dict_flatten(mapping: Any) -> tuple[list[Any], Context]:
    return list(mapping.values()), list(mapping.keys())


def _dict_unflatten(values: Iterable[Any], keys: Context) -> dict[Any, Any]:
    return dict(zip(keys, values, strict=True))


def _ordereddict_unflatten(values: Iterable[Any], keys: Context) -> OrderedDict[Any, Any]:
    return OrderedDict(_dict_unflatten(values, keys))


def _positions(sequence: Any, context: Context) -> Iterator[KeyEntry]:
    return map(SequenceKey, range(len(sequence)))


def _keys(mapping: Any, context: Context) -> Iterator[KeyEntry]:
    return map(MappingKey, mapping)


_tuple_flatten, _ordereddict_flatten = _list_flatten, _dict_flatten
_tuple_flatten_with_keys = _list_flatten_with_keys = _keyed(_list_flatten, _positions)
_dict_flatten_with_keys = _ordereddict_flatten_with_keys = _keyed(_dict_flatten, _keys)


def _serialized(kind: Any) -> _Serialized:
    if kind not in SUPPORTED_SERIALIZED_TYPES:
        raise NotImplementedError(f"{kind} was not registered with a serialized_type_name.")
    return SUPPORTED_SERIALIZED_TYPES[kind]


def _kind_named(name: str) -> Any:
    for kind, serialized in SUPPORTED_SERIALIZED_TYPES.items():
        if serialized.name == name:
            return kind
    raise NotImplementedError(f"No pytree node has the serialized_type_name {name!r}.")


def _dump_defaultdict(context: Context) -> DumpableContext:
    factory, keys = context
    return {
        "default_factory_module": factory.__module__,
        "default_factory_name": factory.__qualname__,
        "dict_context": keys,
    }


def _load_defaultdict(dumped: DumpableContext) -> Context:
    module = importlib.import_module(dumped["default_factory_module"])
    return [getattr(module, dumped["default_factory_name"]), dumped["dict_context"]]


def _built_in(
    kind: Any, flatten: Function, unflatten: Function, keys: Function, *conversions: Function
) -> None:
    SUPPORTED_NODES[kind] = NodeDef(kind, flatten, unflatten, _keyed(flatten, keys))
    name = f"{kind.__module__}.{kind.__name__}"
    SUPPORTED_SERIALIZED_TYPES[kind] = _Serialized(name, *conversions)


_built_in(tuple, _list_flatten, _tuple_unflatten, _positions)
_built_in(list, _list_flatten, _list_unflatten, _positions)
_built_in(deque, lambda x: (list(x), x.maxlen), deque, _positions)
_built_in(dict, _dict_flatten, _dict_unflatten, _keys)
_built_in(OrderedDict, _dict_flatten, _ordereddict_unflatten, _keys)
_built_in(
    defaultdict,
    lambda x: (list(x.values()), [x.default_factory, list(x)]),
    lambda items, context: defaultdict(context[0], _dict_unflatten(items, context[1])),
    _keys,
    _dump_defaultdict,
    _load_defaultdict,
)
_built_in(
    namedtuple,  # stands for every tuple with named fields, those that ops return too
    lambda x: (list(x), type(x)),
    lambda items, kind: kind(*items),
    lambda x, kind: map(GetAttrKey, x._fields) if is_namedtuple(x) else _positions(x, kind),
    lambda kind: _serialized(kind).name,
    _kind_named,
)
STANDARD_DICT_TYPES = frozenset((dict, OrderedDict, defaultdict))
BUILTIN_TYPES = frozenset(SUPPORTED_NODES)


def is_namedtuple_class(cls: Any) -> bool:
    is_tuple = isinstance(cls, type) and issubclass(cls, tuple)
    return is_tuple and hasattr(cls, "_fields") and hasattr(cls, "_make")


def is_structseq_class(cls: Any) -> bool:
    is_tuple = isinstance(cls, type) and issubclass(cls, tuple)
    return is_tuple and (issubclass(cls, _Result) or hasattr(cls, "n_sequence_fields"))


def is_namedtuple_instance(obj: Any) -> bool:
    return is_namedtuple_class(type(obj))


def is_structseq_instance(obj: Any) -> bool:
    return is_structseq_class(type(obj))


def is_namedtuple(obj: Any) -> bool:
    return is_namedtuple_class(obj) or is_namedtuple_instance(obj)


def is_structseq(obj: Any) -> bool:
    return is_structseq_class(obj) or is_structseq_instance(obj)


def _get_node_type(tree: PyTree) -> Any:
    return namedtuple if isinstance(tree, tuple) and hasattr(tree, "_fields") else type(tree)


def tree_is_leaf(tree: PyTree, is_leaf: IsLeaf = None) -> bool:
    return (is_leaf is not None and is_leaf(tree)) or _get_node_type(tree) not in SUPPORTED_NODES


def _flatten_node(tree: PyTree) -> tuple[list[Any], Context]:
    children, context = SUPPORTED_NODES[_get_node_type(tree)].flatten_fn(tree)
    return list(children), context


_is_leaf, _is_namedtuple_instance = tree_is_leaf, is_namedtuple_instance

# Structures


class TreeSpec:
    """A pytree without its leaves. That of a leaf has no type."""

    def __init__(self, type: Any, context: Context, children_specs: list[TreeSpec]) -> None:
        self.type, self.context, self.children_specs = type, context, children_specs

    @property
    def num_leaves(self) -> int:
        return sum(each.num_leaves for each in self.children_specs) if self.type else 1

    @property
    def num_nodes(self) -> int:
        return 1 + sum(each.num_nodes for each in self.children_specs)

    @property
    def num_children(self) -> int:
        return len(self.children_specs)

    def is_leaf(self) -> bool:
        return self.type is None

    def children(self) -> list[TreeSpec]:
        return list(self.children_specs)

    def child(self, index: int) -> TreeSpec:
        return self.children_specs[index]

    def __eq__(self, other: object) -> bool:
        return isinstance(other, TreeSpec) and vars(self) == vars(other)

    def __hash__(self) -> int:
        return hash((self.type, *self.children_specs))  # a context may be a list

    def __repr__(self) -> str:
        if self.type is None:
            return "*"
        return f"TreeSpec({self.type.__name__}, {self.context}, {self.children_specs})"

    def _unflatten(self, leaves: Iterator[Any]) -> PyTree:
        if self.type is None:
            return next(leaves)
        children = [each._unflatten(leaves) for each in self.children_specs]
        return SUPPORTED_NODES[self.type].unflatten_fn(children, self.context)

    def unflatten(self, leaves: Iterable[Any]) -> PyTree:
        given = list(leaves)
        if len(given) != self.num_leaves:
            raise ValueError(f"The structure has {self.num_leaves} leaves, not {len(given)}.")
        return self._unflatten(iter(given))

    def _children_of(self, tree: PyTree) -> list[Any] | None:
        """The standard dicts stand for one another, with their keys in any order."""
        kind = _get_node_type(tree)
        if self.type in STANDARD_DICT_TYPES and kind in STANDARD_DICT_TYPES:
            keys = self.context[1] if self.type is defaultdict else self.context
            return [tree[key] for key in keys] if tree.keys() == set(keys) else None
        if kind is not self.type:
            return None
        children, context = _flatten_node(tree)
        return children if kind is deque or context == self.context else None

    def flatten_up_to(self, tree: PyTree) -> list[Any]:
        """The parts of `tree` that stand where this has leaves."""
        if self.type is None:
            return [tree]
        children = self._children_of(tree)
        if children is None or len(children) != self.num_children:
            raise ValueError(f"A {type(tree).__name__} does not have the structure {self}.")
        pairs = zip(self.children_specs, children, strict=True)
        return [leaf for spec, child in pairs for leaf in spec.flatten_up_to(child)]


class LeafSpec(TreeSpec):
    def __init__(self) -> None:
        super().__init__(None, None, [])


PyTreeSpec, treespec_leaf = TreeSpec, LeafSpec


def treespec_tuple(iterable: Iterable[TreeSpec] = (), /) -> TreeSpec:
    return TreeSpec(tuple, None, list(iterable))


def treespec_dict(mapping: Any = (), /, **keywords: TreeSpec) -> TreeSpec:
    children, keys = _dict_flatten(dict(mapping, **keywords))
    return TreeSpec(dict, keys, children)


def treespec_pprint(treespec: TreeSpec) -> str:
    return repr(treespec.unflatten([LeafSpec()] * treespec.num_leaves))


def _to_json(spec: TreeSpec) -> dict[str, Any]:
    if spec.type is None:
        return {"type": None, "context": None, "children_spec": []}
    name, dump, _ = _serialized(spec.type)
    children = [_to_json(each) for each in spec.children_specs]
    return {"type": name, "context": dump(spec.context), "children_spec": children}


def _from_json(node: dict[str, Any]) -> TreeSpec:
    if node["type"] is None:
        return LeafSpec()
    kind, children = _kind_named(node["type"]), [_from_json(x) for x in node["children_spec"]]
    return TreeSpec(kind, _serialized(kind).load(node["context"]), children)


def _check_protocol(protocol: int | None) -> None:
    if protocol not in (None, 1):
        raise ValueError(f"Structures are serialised by protocol 1, not {protocol!r}.")


def treespec_dumps(treespec: TreeSpec, protocol: int | None = None) -> str:
    _check_protocol(protocol)
    return json.dumps([1, _to_json(treespec)])


def treespec_loads(serialized: str) -> TreeSpec:
    protocol, root = json.loads(serialized)
    _check_protocol(protocol)
    return _from_json(root)


# Flattening and mapping


def tree_flatten(tree: PyTree, is_leaf: IsLeaf = None) -> tuple[list[Any], TreeSpec]:
    if tree_is_leaf(tree, is_leaf):
        return [tree], LeafSpec()
    children, context = _flatten_node(tree)
    parts = [tree_flatten(child, is_leaf) for child in children]
    leaves = [leaf for found, _ in parts for leaf in found]
    return leaves, TreeSpec(_get_node_type(tree), context, [spec for _, spec in parts])


def tree_unflatten(leaves: Iterable[Any], treespec: TreeSpec) -> PyTree:
    if not isinstance(treespec, TreeSpec):
        raise TypeError(f"tree_unflatten takes a TreeSpec last, not a {type(treespec).__name__}.")
    return treespec.unflatten(leaves)


@impure
def tree_leaves(tree: PyTree, is_leaf: IsLeaf = None) -> list[Any]:
    return tree_flatten(tree, is_leaf)[0]


def tree_iter(tree: PyTree, is_leaf: IsLeaf = None) -> Iterator[Any]:
    return iter(tree_leaves(tree, is_leaf))


def arg_tree_leaves(*args: PyTree, **kwargs: PyTree) -> list[Any]:
    return tree_leaves((args, kwargs))


def tree_structure(tree: PyTree, is_leaf: IsLeaf = None) -> TreeSpec:
    return tree_flatten(tree, is_leaf)[1]


def tree_leaves_with_path(tree: PyTree, is_leaf: IsLeaf = None) -> list[tuple[KeyPath, Any]]:
    if tree_is_leaf(tree, is_leaf):
        return [((), tree)]
    flatten = SUPPORTED_NODES[_get_node_type(tree)].flatten_with_keys_fn
    if flatten is None:
        raise ValueError(f"{type(tree)} was not registered with a flatten_with_keys_fn.")
    return [
        ((key, *path), leaf)
        for key, child in flatten(tree)[0]
        for path, leaf in tree_leaves_with_path(child, is_leaf)
    ]


def tree_flatten_with_path(tree: PyTree, is_leaf: IsLeaf = None) -> tuple[list[Any], TreeSpec]:
    return tree_leaves_with_path(tree, is_leaf), tree_structure(tree, is_leaf)


def _broadcast_to_and_flatten(
    tree: PyTree, treespec: TreeSpec, is_leaf: IsLeaf = None
) -> list[Any] | None:
    """A value for each leaf of `treespec`, if `tree` is an outer part of it."""
    given, outer = tree_flatten(tree, is_leaf)
    try:
        parts = outer.flatten_up_to(treespec.unflatten([0] * treespec.num_leaves))
    except ValueError:
        return None
    return [x for x, part in zip(given, parts, strict=True) for _ in tree_leaves(part)]


def tree_map(func: Function, tree: PyTree, *rests: PyTree, is_leaf: IsLeaf = None) -> PyTree:
    leaves, spec = tree_flatten(tree, is_leaf)
    return spec.unflatten(map(func, leaves, *map(spec.flatten_up_to, rests)))


def tree_map_(func: Function, tree: PyTree, *rests: PyTree, is_leaf: IsLeaf = None) -> PyTree:
    """For the side effects: it returns `tree`."""
    leaves, spec = tree_flatten(tree, is_leaf)
    for arguments in zip(leaves, *map(spec.flatten_up_to, rests), strict=True):
        func(*arguments)
    return tree


def tree_map_with_path(
    func: Function, tree: PyTree, *rests: PyTree, is_leaf: IsLeaf = None
) -> PyTree:
    paths = iter([path for path, _ in tree_leaves_with_path(tree, is_leaf)])
    return tree_map(lambda *leaves: func(next(paths), *leaves), tree, *rests, is_leaf=is_leaf)


def _predicate(selector: Any) -> Function:
    if isinstance(selector, type | tuple | UnionType):
        return lambda leaf: isinstance(leaf, selector)  # type: ignore[arg-type,unused-ignore]
    if not callable(selector):
        raise TypeError(f"Leaves are chosen by types or by a predicate, not by {selector!r}.")
    return selector  # type: ignore[no-any-return]


def _only(selector: Any, func: Function) -> Function:
    is_chosen = _predicate(selector)
    return lambda leaf: func(leaf) if is_chosen(leaf) else leaf


def map_only(selector: Any, /) -> Function:
    """A decorator that makes a function leave alone the leaves that are not chosen."""
    return lambda func: wraps(func)(_only(selector, func))


def tree_map_only(selector: Any, /, func: Function, tree: PyTree, is_leaf: IsLeaf = None) -> PyTree:
    return tree_map(_only(selector, func), tree, is_leaf=is_leaf)


def tree_map_only_(
    selector: Any, /, func: Function, tree: PyTree, is_leaf: IsLeaf = None
) -> PyTree:
    return tree_map_(_only(selector, func), tree, is_leaf=is_leaf)


def tree_all_only(kinds: Any, /, pred: Function, tree: PyTree, is_leaf: IsLeaf = None) -> bool:
    return all(pred(x) for x in tree_leaves(tree, is_leaf) if isinstance(x, kinds))


def tree_any_only(kinds: Any, /, pred: Function, tree: PyTree, is_leaf: IsLeaf = None) -> bool:
    return any(pred(x) for x in tree_leaves(tree, is_leaf) if isinstance(x, kinds))


tree_all, tree_any = partial(tree_all_only, object), partial(tree_any_only, object)

__getattr__ = absent(__name__)

"""Caches of layers. One capture of `cache[self.layer]` serves every key."""

import pytest
from both_ways import both_ways, normal, outcome

pytestmark = pytest.mark.usefixtures("on_reference")

LAYERS = range(8)


class Layer:
    def __init__(self, position):
        self.position = position


@pytest.mark.parametrize("kind", [list, lambda items: dict(enumerate(items))], ids=["list", "dict"])
@both_ways(traces=2)
def test_an_item_is_read_and_replaced(to_static, kind):
    def attend(layer, x, cache):
        if layer.position < len(cache):
            cache[layer.position] = cache[layer.position] + x
        return cache[layer.position] * 2

    converted, cache = to_static(attend), kind([normal(3, seed=n) for n in LAYERS])
    for n in (*LAYERS, 3):
        yield converted(Layer(n), normal(3, seed=9), cache), [cache[k] for k in LAYERS]


@both_ways(traces=3)
def test_a_dict_is_filled(to_static):
    def attend(layer, x, cache):
        cache[layer.position] = x + cache[layer.position] if layer.position in cache else x
        return cache.get(layer.position)

    converted, cache = to_static(attend), {}
    for n in (*LAYERS, *LAYERS):
        yield converted(Layer(n), normal(3, seed=n), cache), dict(cache)


@both_ways(traces=2, lazy=1)
def test_an_object_in_a_list_is_changed(to_static):
    def attend(layer, x):
        states[layer.position].total += x

    converted, states = to_static(attend), [Layer(n) for n in LAYERS]
    for each in states:
        each.total = normal(3)
    for n in (*LAYERS, -1, 8):
        yield outcome(converted, Layer(n), normal(3, seed=1)), [each.total for each in states]


def with_the_first(cache, n):
    cache[n] = cache[n] + 1
    return cache[0]


def with_all(cache, n):
    cache[n] = cache[n] + 1
    return sum(cache)


def with_a_copy(cache, n):
    return cache[n] + cache.copy()[1]


@pytest.mark.parametrize("function", [with_the_first, with_all, with_a_copy])
@both_ways(traces=3)
def test_other_items_are_used_too(to_static, function):
    converted, cache = to_static(function), [normal(3, seed=n) for n in range(3)]
    for n in (1, 2, 0, 1):
        yield converted(cache, n), cache[:]


@both_ways(traces=3)
def test_two_keys_may_be_equal(to_static):
    def moved(cache, a, b):
        cache[a] = cache[a] + 1
        return cache[b]

    converted, cache = to_static(moved), [normal(3, seed=n) for n in range(3)]
    for keys in ((0, 1), (1, 0), (2, 2)):
        yield converted(cache, *keys)


@both_ways(traces=2)
def test_an_empty_list_is_filled(to_static):
    def attend(x, cache):
        while len(cache) < 2:
            cache.append(Layer(x))
        cache[1].position = cache[1].position * 2
        return cache[0]

    converted = to_static(attend)
    for cache in ([], []):
        for n in range(2):
            first = converted(normal(3, seed=n), cache)
            yield first is cache[0], [each.position for each in cache]

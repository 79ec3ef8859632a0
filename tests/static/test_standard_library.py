"""What the standard library reads behind the interpreter's back is guarded, or is a graph break."""

import collections
import contextlib
import contextvars
import copy
import functools
import inspect
import logging
import threading
import types
import warnings

import pytest
from both_ways import UP, both_ways, normal, outcome, over_samples

import jitloom as jt

pytestmark = pytest.mark.usefixtures("on_reference")


@both_ways(traces=5)
def test_a_signature_changes(to_static):
    def inner(a=1, *, b=2): ...

    outer = functools.wraps(inner)(lambda *args: None)
    defaults = to_static(lambda: [x.default for x in inspect.signature(outer).parameters.values()])
    yield defaults(), defaults()
    inner.__defaults__ = (3,)
    yield defaults()
    inner.__kwdefaults__["b"] = 4
    yield defaults()
    outer.__wrapped__ = lambda c=5: None
    yield defaults()
    outer.__signature__ = inspect.Signature()
    yield defaults()


@both_ways(traces=2)
def test_a_cache_is_cleared(to_static):
    state = {"gain": 2}
    gain = functools.cache(lambda name: state[name])
    scaled = to_static(lambda x: x * gain("gain"))
    yield scaled(jt.array(UP))
    state["gain"] = 3
    yield scaled(jt.array(UP))
    gain.cache_clear()
    yield scaled(jt.array(UP))


@both_ways(traces=3)
def test_a_cached_method_has_another_owner(to_static):
    class Layer:
        @functools.cache  # noqa: B019
        def gain(self, *, times):
            return self.size * times

    scaled = to_static(lambda x, layer: x * layer.gain(times=2))
    for size in (1, 2, 3):
        layer = Layer()
        layer.size = size
        yield scaled(jt.array(UP), layer)


@both_ways()
def test_a_cached_tensor_is_an_input(to_static):
    table = functools.lru_cache(lambda size: jt.rand(size))
    shifted = to_static(lambda x: x + table(len(x)))
    yield shifted(jt.array(UP))
    table(3).assign(jt.zeros(3))
    yield shifted(jt.array(UP))


@both_ways(lazy=1, because="has a cache")
def test_a_cache_would_miss_after_an_effect(to_static):
    state = {"gain": 2}
    gain = functools.cache(lambda: state["gain"])

    def scaled(x):
        state["gain"] = 3
        return x * gain()

    converted = to_static(scaled)
    for _ in range(3):
        yield converted(jt.array(UP))


@both_ways(traces=1, lazy=2, because="has a cache")
def test_a_miss_changes_what_was_read_before(to_static):
    state = {"gain": "a"}

    @functools.lru_cache(typed=True)
    def set_up(size, *, name):
        state["gain"] = name

    def named(x):
        before = state["gain"]
        set_up(len(x), name="b")
        return x + 1, before, state["gain"]

    converted = to_static(named)
    for _ in range(2):
        yield converted(jt.array(UP))
        yield converted(jt.array(UP))
        set_up.cache_clear()
        state["gain"] = "a"


def test_a_miss_changes_what_was_read_before_through_a_call():
    state = {"gain": 2}
    set_up = functools.cache(lambda: state.update(gain=3))
    with pytest.raises(jt.jit.ConversionError, match="which has a cache, and now state"):
        jt.to_static(lambda x: (x * state["gain"], set_up()))(jt.array(UP))


@both_ways(lazy=1, because="takes a lock")
def test_something_is_set_up_once_under_a_lock(to_static):
    state, lock = {}, threading.Lock()

    def scaled(x):
        if not state:
            with lock:
                state["gain"] = 3
        return x * state["gain"]

    converted = to_static(scaled)
    for _ in range(3):
        yield converted(jt.array(UP))


def test_a_lock_that_is_always_taken_breaks_the_graph():
    lock = threading.RLock()

    @jt.to_static(full_graph=True)
    def locked(x):
        with lock:
            return x + 1

    locked(jt.array(UP))
    with pytest.raises(jt.jit.ConversionError, match="takes a lock"):
        locked(jt.array(UP))


@both_ways(traces=0, lazy=1, because="has a cache")
def test_a_cache_would_miss_on_one_path(to_static):
    gain = functools.cache(lambda: print("missed") or 2)
    yield to_static(lambda x: x * gain() if x.sum() < 0 else x)(jt.array(UP))


@both_ways(traces=2)
def test_a_context_variable_changes(to_static):
    gain = contextvars.ContextVar("gain", default=2)
    scaled = to_static(lambda x: x * gain.get())
    yield scaled(jt.array(UP))
    gain.set(3)
    yield scaled(jt.array(UP))


@both_ways(traces=0, lazy=1, because="leaves gain changed")
def test_a_context_variable_is_left_changed(to_static):
    gain = contextvars.ContextVar("gain")
    to_static(lambda: bool(gain.set(3)))()
    yield gain.get()


@both_ways(traces=2)
def test_a_read_only_view_follows_its_dict(to_static):
    options = {"gain": 2, "mode": "a"}
    view = types.MappingProxyType(options)

    def scaled(x):
        options["last"] = x
        return view["last"] * view.get("gain"), list(view.keys())

    options["last"], converted = jt.zeros(3), to_static(scaled)
    for options["gain"] in (2, 3, 4):
        yield converted(normal(3, seed=options["gain"]))


@both_ways(traces=2)
def test_the_original_of_a_deep_copy_changes(to_static):
    class Config:
        pass

    config = Config()
    config.a = config.b = [1]

    def grown():
        twin = copy.deepcopy(config)
        twin.a.append(2)
        return twin.b

    converted = to_static(grown)
    yield converted()
    config.b = [1]
    yield converted()


@both_ways(traces=1, lazy=1)
def test_a_logger_is_turned_on(to_static, caplog):
    logger = logging.getLogger("converted")
    noted = to_static(lambda x: logger.info("called") or x + 1)
    for level in (logging.ERROR, logging.INFO):
        caplog.clear()
        with caplog.at_level(level, "converted"):
            yield noted(jt.array(UP)), caplog.messages


@both_ways()
def test_warnings_are_replayed_on_their_path(to_static):
    def complain():
        warnings.warn("negative", FutureWarning, stacklevel=2)

    def checked(x):
        if x.sum() < 0:
            complain()
        return x + 1

    converted = to_static(checked)
    for sign in (1, -1, -1):
        with warnings.catch_warnings(record=True, action="always") as given:
            converted(jt.array(UP) * sign)
        yield [(str(each.message), each.category, each.lineno) for each in given]


@both_ways(traces=0, lazy=1, because="abandons a generator")
def test_an_abandoned_generator_cleans_up(to_static):
    def first():
        log = []

        def items():
            try:
                yield 1
            finally:
                log.append("closed")

        next(items())
        return log

    yield to_static(first)()


@both_ways(traces=0, lazy=1, because="whose message may differ")
def test_a_manager_reads_the_message_of_an_error(to_static):
    class Catching:
        def __enter__(self):
            return self

        def __exit__(self, kind, error, traceback):
            self.message = str(error)
            return True

    def unpack():
        with Catching() as manager:
            _, _ = [1]
        return manager.message

    yield to_static(unpack)()


@both_ways()
def test_a_manager_lets_an_error_of_python_pass(to_static):
    @contextlib.contextmanager
    def nothing():
        yield

    def unpack():
        with contextlib.suppress(ValueError), nothing():
            _, _ = [1]
        return 1

    yield outcome(to_static(unpack))


@over_samples(traces=0, lazy=5, because="one path only")
def test_a_deque_changes_on_one_path(x):
    window = collections.deque([x])
    if x.sum() > 0:
        window.append(x * 2)
    return window[-1]

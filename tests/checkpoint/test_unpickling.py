"""What a pickle may and may not do."""

import argparse
import datetime
import decimal
import enum
import functools
import io
import os
import pathlib
import pickle
import subprocess
import types
import zipfile
from collections import Counter, OrderedDict, defaultdict, deque

import ml_dtypes
import numpy as np
import pytest
import torch
from checkpoint_tools import Call, exactly, load_bytes, torch_bytes, unzipped, zipped

import jitloom as jt
from jitloom.checkpoint import Placeholder

PROTOCOLS = range(6)


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_ordinary_data(protocol):
    content = {
        "numbers": [None, True, -7, 1 << 90, 0.1, -float("inf"), 2 - 3j, decimal.Decimal("1.10")],
        "text": ["é\n\\😀", b"", b"\x00\xff", bytearray(b"ab")],
        "sets": [{1, "a"}, frozenset([(1, 2)])],
        "maps": [OrderedDict(b=1, a=2), Counter("aab"), defaultdict(list, a=[1])],
        "others": [deque([1], 5), range(1, 9, 2), slice(None, 3), ()],
        "args": [argparse.Namespace(out=pathlib.Path("a/b")), types.SimpleNamespace(lr=0.1)],
        "windows": pathlib.PureWindowsPath("C:/a"),
        "time": [datetime.datetime(2020, 2, 29, tzinfo=datetime.UTC), datetime.timedelta(3)],
        (1, "key"): 0,
    }
    loaded = load_bytes(pickle.dumps(content, protocol))
    assert loaded == content
    assert exactly(loaded) == exactly(content)
    assert loaded["maps"][2].default_factory is list


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_numpy_objects(protocol):
    grid = np.arange(24).reshape(2, 3, 4)
    content = [
        *(grid, np.asfortranarray(grid), grid.transpose(1, 0, 2), grid[:, :0], np.array(2.5)),
        *(grid > 3, grid * 1j, grid.astype(ml_dtypes.bfloat16), np.array(["a", "bcé"])),
        np.array(["2020-01-02"], "datetime64[D]"),
        np.array([(1, [2, 3])], [("a", "i2"), ("b", "f4", (2,))]),
        np.array([[{"a": 1}, None], [grid, "x"]], object).T,
        *(np.float32(0.1), np.int64(-3), np.bool_(True), np.str_("é"), np.str_(""), np.dtype("f2")),
    ]
    loaded = load_bytes(pickle.dumps(content, protocol))
    assert exactly(loaded) == exactly(content)
    assert all(x.flags.writeable for x in loaded if isinstance(x, np.ndarray))


@pytest.mark.parametrize("kind", [np.int32, ml_dtypes.bfloat16])
def test_a_big_endian_array(kind):
    array = np.array([1, 256], kind)
    swapped = array.view(f"u{array.itemsize}").byteswap().view(array.dtype.newbyteorder())
    assert exactly(load_bytes(pickle.dumps(swapped))) == exactly(array)


def test_a_checkpoint_that_dill_wrote():
    """By `torch.save(..., pickle_module=dill)` with dill 0.4.1, in the script of its classes."""
    with pytest.warns(UserWarning, match="__main__.Config, __main__.Net"):
        loaded = jt.load(pathlib.Path(__file__).with_name("fixtures") / "dill.pt")
    assert exactly(loaded["model"].state_dict()) == exactly({"layer.weight": torch.ones(1, 2)})
    assert loaded["config"].state == {"rate": 0.5, "sizes": [3]}
    assert loaded["plain"] == [{1}, frozenset([2]), range(1, 9, 2), slice(3), {"a": [1]}, 1j]
    assert exactly(loaded["matrix"]) == exactly(np.array([[1, 2]]))


@pytest.mark.parametrize(
    "call",
    [
        b"cdill._dill\n_eval_repr\nVprint(1)\n\x85R",
        b"cdill._dill\n_load_type\nVeval\n\x85RV1\n\x85R",
        b"cdill._dill\n_create_function\nN}VMain\n\x87R)R",
        b"cdill._dill\n_import_module\nVos.getcwd\n\x85R)R",
        b"cdill._dill\n_create_array\ncos\ngetcwd\n)N\x87R",
        b"cbuiltins\nsetattr\n}Va\nN\x87R",
        b"c_functools\nreduce\ncbuiltins\nprint\n]\x86R",
    ],
)
def test_dill_opens_no_way_to_call_code(call):
    with pytest.raises(jt.CheckpointError, match="a call can run any code"):
        load_bytes(b"\x80\x02" + call + b".")


def test_a_state_dict_keeps_its_metadata():
    state = torch.nn.Sequential(torch.nn.BatchNorm1d(1)).state_dict()
    jt.save(load_bytes(torch_bytes(state)), file := io.BytesIO(), format="pth")
    assert torch.load(io.BytesIO(file.getvalue()))._metadata == state._metadata
    state._metadata[""]["options"] = Options()
    with pytest.warns(UserWarning, match="Options"):
        load_bytes(torch_bytes(state))


def test_names_of_python_2_and_numpy_1():
    array = np.array([200.5, -1], np.float32)
    data = (
        b"\x80\x02}U\x01wcnumpy.core.multiarray\n_reconstruct\ncnumpy\nndarray\nK\x00\x85U\x01b\x87R"
        b"(K\x01K\x02\x85cnumpy\ndtype\nU\x02f4K\x00K\x01\x87R(K\x03U\x01<NNNJ\xff\xff\xff\xffJ\xff"
        b"\xff\xff\xffK\x00tb\x89U\x08" + array.tobytes() + b"tbs."
    )
    assert exactly(load_bytes(data)) == exactly({"w": array})


@pytest.mark.parametrize("weights_only", [True, False])
def test_paths_of_other_systems_and_pythons(weights_only):
    data = b"\x80\x02cpathlib\nWindowsPath\nVa\n\x85Rcpathlib._local\nPosixPath\nVb\n\x85R\x86."
    loaded = load_bytes(data, weights_only=weights_only)
    assert loaded == (pathlib.PureWindowsPath("a"), pathlib.Path("b"))


def test_shared_and_circular_references():
    shared = [np.arange(3)]
    content = {"a": shared, "b": shared, "c": shared[0]}
    content["self"] = content
    loaded = load_bytes(pickle.dumps(content))
    assert loaded["a"] is loaded["b"]
    assert loaded["a"][0] is loaded["c"]
    assert loaded["self"] is loaded


def test_a_var_that_pickle_itself_wrote():
    content = {"w": jt.array([1 << 40], "int64"), "b": jt.array([0.5], "bfloat16")}
    assert exactly(load_bytes(pickle.dumps(content))) == exactly(content)


class Settings:
    restored = 0

    def __init__(self, scale):
        self.scale = scale

    def __setstate__(self, state):
        Settings.restored += 1
        vars(self).update(state)


class Options(dict):
    pass


class Colour(enum.Enum):
    RED = 1


@pytest.mark.parametrize("protocol", [0, 2, 4])
def test_unknown_classes_become_placeholders_with_one_warning(protocol):
    others = [Colour.RED, os.getcwd, functools.partial(max, 1), np.random.default_rng(0)]
    content = [Settings(torch.ones(2)), Options(a=1), Settings(2), *others]
    before = Settings.restored
    with pytest.warns(UserWarning, match="Colour.*Options.*Settings") as caught:
        loaded = load_bytes(pickle.dumps(content, protocol))
    assert [warning.filename for warning in caught] == [load_bytes.__code__.co_filename]
    assert Settings.restored == before
    assert all(isinstance(x, Placeholder) for x in loaded)
    assert loaded[0].state["scale"].tolist() == [1, 1]
    assert loaded[1].entries == {"a": 1}


def test_a_trusted_file_gives_its_objects():
    (loaded,) = load_bytes(torch_bytes([Settings(torch.ones(2))]), weights_only=False)
    assert type(loaded) is Settings
    assert exactly(loaded.scale) == exactly(jt.array([1.0, 1.0]))
    with pytest.raises(TypeError, match="True or False"):
        load_bytes(torch_bytes([]), weights_only=None)


def in_npz(content):
    header = b"{'descr': '|O', 'fortran_order': False, 'shape': (1,)}\n"
    return zipped(
        {"a.npy": b"\x93NUMPY\x01\x00%c\x00" % len(header) + header + pickle.dumps(content)}
    )


def in_inline_storage(content):
    return pickle.dumps(Call(torch.storage._load_from_bytes, pickle.dumps(content)))


@pytest.mark.parametrize("write", [pickle.dumps, torch_bytes, in_npz, in_inline_storage])
def test_a_call_is_refused_by_name_and_does_not_run(write, tmp_path):
    made = str(tmp_path / "made")
    calls = {
        "mkdir": Call(os.mkdir, made),
        "eval": Call(eval, f"open({made!r}, 'w')"),
        "subprocess.Popen": Call(subprocess.Popen, ["touch", made]),
        "makedirs": Call(torch._tensor._rebuild_from_type_v2, os.makedirs, None, (made,), {}),
        "getattr": Call(getattr, pathlib.Path(made), "touch"),
    }
    for name, call in calls.items():
        with pytest.raises(jt.CheckpointError, match=f"{name}.*weights_only=False"):
            load_bytes(write(call))
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    "data",
    [
        b"\x80\x02cargparse\nNamespace\nN}V__init__\nNs\x86b.",
        b"\x80\x02cpathlib\nPosixPath\n)RN}V_drv\nVx\ns\x86b.",
        b"\x80\x02cnumpy\ndtype\nVf4\n\x85R.",
        b"\x80\x02\x82\x01.",
        b"\x80\x02ccollections\nOrderedDict\n)R}Vitems\nNsb.",
        b"\x80\x02ctorch\nfloat32\n)R.",
    ],
)
def test_a_pickle_cannot_alter_or_call_what_it_did_not_build(data):
    with pytest.raises(jt.CheckpointError, match="damaged"):
        load_bytes(data)


def test_bytes_are_never_taken_for_object_pointers():
    state = 1, (1,), np.dtype(object), False, b"A" * 8
    array, scalar = np.zeros(1).__reduce__(), np.float64(0).__reduce__()
    forged = Call(None)
    for forged.reduced in ((*array[:2], state), (scalar[0], (np.dtype(object), b"A" * 8))):
        with pytest.raises(jt.CheckpointError, match="damaged"):
            load_bytes(pickle.dumps(forged))


def test_a_field_outside_its_record_is_refused():
    data = pickle.dumps(np.zeros(1, {"names": ["a"], "formats": ["f8"], "offsets": [77]}), 2)
    with pytest.raises(jt.CheckpointError, match="damaged"):
        load_bytes(data.replace(b"KM", b"J\xff\xff\xff\x7f"))


def nested(depth):
    return b"\x80\x02" + b"]" * depth + b"a" * (depth - 1) + b"."


def test_nesting_up_to_the_limit_loads():
    assert repr(load_bytes(nested(100))) == "[" * 100 + "]" * 100


DOUBLING = b"K\x01" + b"2\x86" * 80
SAME_HASH = b"".join(pickle.dumps(n * ((1 << 61) - 1), 2)[2:-1] for n in range(1, 300))
PAST_A_LIMIT = {
    "lists": nested(101),
    "many lists": nested(100_000),
    "a deep key": b"\x80\x02})" + b"\x85" * 100_000 + b"Ns.",
    "a key that doubles": b"\x80\x02}" + DOUBLING + b"Ns.",
    "a tuple that doubles": b"\x80\x02" + DOUBLING + b".",
    "keys of one hash": b"\x80\x04\x8f(" + SAME_HASH + b"\x90.",
    "deques": b"\x80\x02ccollections\ndeque\nq\x000" + b"h\x00)R" * 50_000 + b"a" * 49_999 + b".",
    "copies": b"\x80\x03cbuiltins\nbytearray\nq\x00B\x00\x00\x01\x00"
    + bytes(1 << 16)
    + b"\x85q\x01"
    + b"h\x00h\x01R0" * 10_000,
}


@pytest.mark.parametrize("name", PAST_A_LIMIT)
def test_past_a_limit(name):
    with pytest.raises(jt.CheckpointError, match=r"limit|over 100"):
        load_bytes(PAST_A_LIMIT[name])


def test_lengths_and_memo_slots_allocate_nothing():
    assert load_bytes(b"\x80\x02]r\xff\xff\xff\x7f.") == []
    for opcode in (pickle.BINBYTES8, pickle.BYTEARRAY8, pickle.BINUNICODE8):
        with pytest.raises(jt.CheckpointError, match="truncated"):
            load_bytes(b"\x80\x05" + opcode + (1 << 50).to_bytes(8, "little") + b"abc.")


def test_a_zip_bomb_is_refused_before_it_is_inflated():
    data = bytearray(zipped(unzipped(torch_bytes(torch.zeros(8))), zipfile.ZIP_DEFLATED))
    size = data.rindex(b"archive/data/0") - 22  # in the directory's entry
    data[size : size + 4] = (1 << 31).to_bytes(4, "little")
    with pytest.raises(jt.CheckpointError, match=r"compressed.*limit is 256 MiB plus 64 times"):
        load_bytes(bytes(data))


def test_trust_lifts_the_limit_on_inflation():
    data = torch_bytes(torch.ones(1).expand(1 << 15, 1 << 15))
    with pytest.raises(jt.CheckpointError, match="limit"):
        load_bytes(data)
    assert load_bytes(data, weights_only=False).shape == [1 << 15, 1 << 15]


def test_only_a_placeholder_for_a_module_has_a_state_dict(tmp_path):
    layer = torch.nn.Linear(1, 2)
    torch.save([layer, layer, torch.nn.utils.rnn.pad_sequence], tmp_path / "twice.pt")
    with pytest.warns(UserWarning, match="placeholders"):
        first, second, other = jt.load(tmp_path / "twice.pt")
    assert first is second
    assert exactly(first.state_dict()) == exactly(layer.state_dict())
    assert not hasattr(other, "state_dict")

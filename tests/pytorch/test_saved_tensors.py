"""What a tensor keeps through a file, whichever of the two libraries writes and reads it."""

import io
import pickle
import types
import zipfile

import numpy as np
import pytest
from differential import real_torch

import jitloom.torch as ours

pytestmark = pytest.mark.usefixtures("on_reference")
each_way = pytest.mark.parametrize(
    ("writer", "reader"),
    [(ours, real_torch), (real_torch, ours), (ours, ours)],
    ids=["out", "in", "back"],
)


def saved(torch, content, **options):
    torch.save(content, file := io.BytesIO(), **options)
    file.seek(0)
    return file


def grid(torch):
    return torch.arange(24.0).view(2, 3, 4).clone()


VIEWS = {
    "whole first": lambda x: [x, x[1], x[:, 1:, ::2], x[1, 2, 3]],
    "part first": lambda x: [x[1, 1:], x.permute(2, 0, 1), x],
    "permuted first": lambda x: [x.permute(2, 0, 1), x[0], x.view(-1)],
    "tied": lambda x: [x, x.detach(), x.data],
    "overlapping": lambda x: [x[0, 0], x[0, :, :1].expand(3, 5), x.view(-1).unfold(0, 5, 2)],
    "alone": lambda x: [x[1, 1:]],
    "unit axes": lambda x: [x[None].transpose(0, 2), x[:1]],
}


def facts(tensors):
    return [
        (x.tolist(), x.stride(), x.storage_offset(), x.untyped_storage().nbytes()) for x in tensors
    ]


@each_way
@pytest.mark.parametrize("name", VIEWS)
@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "int8"])
def test_views_of_one_storage(writer, reader, name, dtype):
    def views(torch):
        return VIEWS[name](grid(torch).to(getattr(torch, dtype)))

    file = saved(writer, views(writer))
    assert sum("/data/" in entry for entry in zipfile.ZipFile(file).namelist()) == 1
    file.seek(0)
    loaded, expected = reader.load(file), views(real_torch)
    assert facts(loaded) == facts(expected)
    assert len(set(map(id, loaded))) == len(loaded)
    for tensors in (loaded, expected):
        tensors[0].add_(50)
    assert facts(loaded) == facts(expected)


def test_views_in_the_legacy_format():
    views = VIEWS["part first"](grid(real_torch))
    loaded = ours.load(saved(real_torch, views, _use_new_zipfile_serialization=False))
    for tensors in (loaded, views):
        tensors[0].neg_()
    assert facts(loaded) == facts(views)


@each_way
def test_views_of_a_complex_storage(writer, reader):
    z = writer.tensor([[1 + 2j, 3j], [4, 5 - 1j]])
    whole, turned, row = reader.load(saved(writer, [z, z.t(), z[1]]))
    whole.mul_(2)
    assert (turned.tolist(), turned.stride()) == ([[2 + 4j, 8], [6j, 10 - 2j]], (1, 2))
    assert row.tolist() == [8, 10 - 2j]


@pytest.mark.parametrize("reader", [ours, real_torch])
def test_tensors_whose_strides_tell_only_part_of_the_story(reader):
    x = grid(ours)
    z = ours.complex(x, -x)
    content = [
        x.flip(0).transpose(0, 1)[1:].view(-1),  # of strides that are only assumed
        *(x, x.view(ours.int32), ours.from_numpy(x.numpy()[1:, ::2])),
        *(z, z.imag, z.conj()[1], ours.view_as_complex(grid(ours).view(-1, 2))[3:]),
        ours.from_numpy(np.arange(6).reshape(2, 3) * 1j).t(),
    ]
    loaded = reader.load(saved(ours, content))
    assert [each.tolist() for each in loaded] == [each.tolist() for each in content]


@pytest.mark.parametrize("reader", [ours, real_torch])
@pytest.mark.parametrize("length", [16, 18])
def test_views_in_other_dtypes_share_their_bytes_again(reader, length):
    raw = ours.zeros(length, dtype=ours.uint8)
    content = [raw[4:16].view(ours.float32), raw[8:16].view(ours.int32), raw]
    floats, integers, raw = reader.load(saved(ours, content))
    floats[1] = 2
    assert (integers.tolist(), raw[11].item(), len(raw)) == ([1 << 30, 0], 64, length)


@pytest.mark.parametrize("writer", [ours, real_torch])
def test_a_dense_tensor_loads_as_no_view(writer):
    x = grid(writer)[None].contiguous(memory_format=writer.channels_last)
    for original in (x, grid(writer), grid(writer).transpose(0, 1)):
        loaded = ours.load(saved(writer, original))
        assert (loaded._view, facts([loaded])) == (None, facts([original]))


@each_way
def test_parameters_attributes_and_gradient_flags(writer, reader):
    flat = writer.arange(4.0)
    first, frozen = writer.nn.Parameter(flat[:2]), writer.nn.Parameter(flat[2:], False)
    first.scale, flat.note = writer.tensor(0.5), {"unit": "m"}
    content = [flat, first, frozen, flat.detach().requires_grad_(), first]
    flat, first, frozen, leaf, again = reader.load(saved(writer, content))
    assert (type(first), type(frozen), again is first) == (reader.nn.Parameter,) * 2 + (True,)
    assert [x.requires_grad for x in (flat, first, frozen, leaf)] == [False, True, False, True]
    assert (first.scale.item(), flat.note, hasattr(leaf, "note")) == (0.5, {"unit": "m"}, False)
    (first * 3).sum().backward()
    flat.add_(1)
    assert (first.tolist(), first.grad.tolist(), leaf.grad) == ([1, 2], [3, 3], None)


@each_way
def test_a_state_dict_keeps_its_metadata(writer, reader):
    state = writer.nn.Sequential(writer.nn.BatchNorm1d(1)).state_dict()
    assert reader.load(saved(writer, state))._metadata == {"": {"version": 1}, "0": {"version": 2}}


@each_way
def test_buffers_and_meta_tensors(writer, reader):
    content = (
        writer.nn.Buffer(writer.ones(1), persistent=False),
        writer.ones(2, 3, device="meta"),
    )
    buffer, meta = reader.load(saved(writer, content))
    assert (isinstance(buffer, reader.nn.Buffer), buffer.persistent) == (True, False)
    assert (meta.is_meta, meta.shape, meta.stride()) == (True, (2, 3), (3, 1))


def test_loading_to_the_meta_device():
    loaded = ours.load(saved(real_torch, grid(real_torch)[1].t()), map_location="meta")
    assert (loaded.is_meta, loaded.shape, loaded.stride()) == (True, (4, 3), (1, 4))


class Ours(ours.Tensor):
    pass


class Theirs(real_torch.Tensor):
    pass


@each_way
def test_a_subclass_loads_only_if_it_is_allowed(writer, reader):
    kinds = {ours: Ours, real_torch: Theirs}
    x = writer.ones(2).as_subclass(kinds[writer])
    x.label = "cat"
    with pytest.raises(pickle.UnpicklingError, match=kinds[writer].__name__):
        reader.load(saved(writer, x))
    name = f"{__name__}.{kinds[writer].__name__}"
    with reader.serialization.safe_globals([(kinds[reader], name)]):
        loaded = reader.load(saved(writer, x))
    assert (type(loaded), loaded.label, loaded.tolist()) == (kinds[reader], "cat", [1, 1])


class Counted(ours.Tensor):
    def __getstate__(self):
        return self.count + 1

    def __setstate__(self, state):
        self.count = state * 10


def test_a_subclass_may_have_a_state_of_its_own():
    x = ours.ones(1).as_subclass(Counted)
    x.count = 1
    assert ours.load(saved(ours, x), weights_only=False).count == 20


def test_attributes_get_no_way_around_the_checks():
    x = real_torch.ones(1)
    x.extra = Theirs
    with pytest.raises(pickle.UnpicklingError, match="Theirs"):
        ours.load(saved(real_torch, x))
    x.extra, x._storage = None, 1
    with pytest.raises(ValueError, match="_storage"):
        ours.load(saved(real_torch, x))


@each_way
def test_a_lazy_parameter_stays_lazy(writer, reader):
    loaded = reader.load(saved(writer, writer.nn.LazyLinear(2).weight), weights_only=False)
    assert type(loaded) is reader.nn.parameter.UninitializedParameter


def test_a_bound_method_keeps_its_object():
    layer = ours.nn.Linear(1, 1)
    layer, forward = ours.load(saved(ours, [layer, layer.forward]), weights_only=False)
    assert forward.__self__ is layer


def test_another_pickle_module_and_protocol():
    class Pickler(pickle._Pickler):
        def save(self, obj, save_persistent_id=True):
            super().save(range if obj is test_another_pickle_module_and_protocol else obj)

    class Unpickler(pickle.Unpickler):
        def find_class(self, module, name):
            return "renamed" if name == "range" else super().find_class(module, name)

    module = types.SimpleNamespace(Pickler=Pickler, Unpickler=Unpickler)
    content = [test_another_pickle_module_and_protocol, ours.ones(1)]
    file = saved(ours, content, pickle_module=module, pickle_protocol=4)
    assert zipfile.ZipFile(file).read("archive/data.pkl").startswith(b"\x80\x04")
    file.seek(0)
    name, x = ours.load(file, pickle_module=module)
    assert (name, x.tolist()) == ("renamed", [1])
    with pytest.raises(RuntimeError, match="pickle_module"):
        ours.load(file, pickle_module=module, weights_only=True)

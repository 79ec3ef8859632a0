"""Files that real PyTorch writes."""

import io
import pickle
import subprocess
import sys
import warnings
import zipfile
from collections import OrderedDict

import numpy as np
import pytest
import torch
from checkpoint_tools import (
    TORCH_DTYPES,
    Call,
    exactly,
    legacy_bytes,
    load_bytes,
    random_bits,
    torch_bytes,
    unzipped,
    zipped,
)

import jitloom as jt
from jitloom import nn

both_formats = pytest.mark.parametrize("write", [torch_bytes, legacy_bytes])


@both_formats
@pytest.mark.parametrize("weights_only", [True, False])
def test_every_dtype_keeps_its_bits(write, weights_only):
    content = {dtype: random_bits(dtype, 3, 50)[1:, 7:] for dtype in TORCH_DTYPES}
    assert exactly(load_bytes(write(content), weights_only=weights_only)) == exactly(content)


def views():
    base = torch.arange(120.0).reshape(2, 3, 4, 5)
    return {
        "whole": base,
        "permuted": base.permute(3, 1, 0, 2),
        "channels last": base.contiguous(memory_format=torch.channels_last),
        "stepped": base[1, ::2, 1:, ::3],
        "diagonal": base[0, 0].diagonal(1),
        "expanded": base[0, 0, :, :1].expand(3, 4, 6),
        "windows": base.flatten().unfold(0, 7, 2),
        "scalar": base[1, 2, 3, 4],
        "empty": base[:, :0],
        "parameter": torch.nn.Parameter(base[1]),
        "buffer": torch.nn.Buffer(base[0].clone()),
        "negated": torch.complex(base, base + 1).conj().imag,
        "conjugated": torch.complex(base, base + 1).conj(),
    }


@both_formats
@pytest.mark.parametrize("protocol", [2, 4, 5])
def test_views_of_shared_storage(write, protocol):
    content = views()
    del content["negated" if write is legacy_bytes else "conjugated"]
    assert exactly(load_bytes(write(content, pickle_protocol=protocol))) == exactly(content)


def test_kernels_read_loaded_views(device):
    content = {name: views()[name] for name in ("permuted", "expanded", "scalar", "stepped")}
    doubled = {name: x * 2 for name, x in load_bytes(torch_bytes(content)).items()}
    jt.sync(doubled.values())
    assert exactly(doubled) == exactly({name: x * 2 for name, x in content.items()})


def test_writing_to_one_view_leaves_the_others(device):
    base = torch.arange(8.0)
    whole, part = load_bytes(torch_bytes([base, base[2:6]]))
    whole += 100
    whole.sync()
    part.data[0] = -1
    assert (whole.tolist(), (part + 0).tolist()) == ((base + 100).tolist(), [-1, 3, 4, 5])


def test_a_loaded_var_is_like_any_other(device):
    def loaded():
        return load_bytes(torch_bytes(torch.arange(6.0).reshape(2, 3).t()))

    expected, fetched, x = [[0, 3], [1, 4], [2, 5]], [], loaded()
    jt.fetch(loaded(), fetched.append)
    jt.sync_all(True)
    copy = "for (int i = 0; i < in0->num; i++) out0_p[i] = in0_p[i];"
    copies = [jt.code(x.shape, x.dtype, [loaded()], cpu_src=copy), jt.grad(x * x / 2, x)]
    copies += [*fetched, np.from_dlpack(loaded()), pickle.loads(pickle.dumps(loaded()))]
    assert [each.tolist() for each in copies] == [expected] * 5


def test_tied_weights_are_one_var():
    weight = torch.ones(2, 3)
    loaded = load_bytes(torch_bytes([weight.detach(), weight.detach(), weight.t()]))
    assert loaded[0] is loaded[1] is not loaded[2]


def test_a_second_file_does_not_get_the_storages_of_the_first():
    loaded = [load_bytes(torch_bytes({"w": torch.full((2,), n)}))["w"] for n in (1, 2)]
    assert [x.tolist() for x in loaded] == [[1, 1], [2, 2]]


@pytest.mark.parametrize("compression", [zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED])
@pytest.mark.parametrize("folder", ["", "é (1)/", "outer/inner/"])
def test_a_zip_that_was_packed_again(compression, folder, device):
    content = {"odd": random_bits("uint8", 3), "wide": torch.arange(5.0).double()}
    records = {
        name.replace("archive/", folder): data
        for name, data in reversed(unzipped(torch_bytes(content)).items())
        if "byteorder" not in name
    }
    loaded = load_bytes(zipped({"__MACOSX/data.pkl": b"", **records}, compression))
    assert exactly(loaded) == exactly(content)
    assert loaded["wide"].sum().item() == 10


def test_invalid_crcs():
    torch.serialization.set_crc32_options(False)
    try:
        data = torch_bytes(torch.arange(4))
    finally:
        torch.serialization.set_crc32_options(True)
    assert load_bytes(data).tolist() == [0, 1, 2, 3]


@pytest.mark.parametrize("dtype", ["int16", "bfloat16", "float64", "complex64", "uint32", "bool"])
def test_big_endian(dtype):
    tensor = random_bits(dtype, 6)
    records = unzipped(torch_bytes(tensor))
    width = tensor.element_size() // (2 if tensor.is_complex() else 1)
    records["archive/data/0"] = (
        np.frombuffer(records["archive/data/0"], f"u{width}").byteswap().data
    )
    records["archive/byteorder"] = b"big"
    assert exactly(load_bytes(zipped(records))) == exactly(tensor)


def test_any_byte_but_zero_is_true(device):
    records = unzipped(torch_bytes(torch.zeros(3, dtype=torch.bool)))
    loaded = load_bytes(zipped(records | {"archive/data/0": bytes([0, 2, 255])}))
    assert loaded.int32().tolist() == [0, 1, 1]


@pytest.mark.parametrize("weights_only", [True, False])
def test_tensors_in_a_plain_pickle(weights_only):
    content = {"w": torch.arange(6.0).reshape(2, 3).t(), "n": [torch.tensor(3)]}
    loaded = load_bytes(pickle.dumps(content), weights_only=weights_only)
    assert exactly(loaded) == exactly(content)


def test_sizes_dtypes_and_devices_become_plain_values():
    content = [torch.Size([2, 3]), torch.bfloat16, torch.device("cuda:1"), torch.device("cpu")]
    assert load_bytes(torch_bytes(content)) == [(2, 3), "bfloat16", "cuda:1", "cpu"]


@both_formats
def test_sparse_and_quantised_tensors_become_dense(write):
    dense = torch.tensor([[0, 1.5, 0], [-2, 0, 0.25]])
    noise = torch.randn(2, 300, generator=torch.Generator().manual_seed(0))
    with warnings.catch_warnings(action="ignore"):
        sparse = [
            dense.to_sparse(),
            dense.to_sparse(1),
            dense.to_sparse_csr(),
            dense.to_sparse_csc(),
        ]
        sparse += [torch.sparse_coo_tensor([[1, 1]], [2.0, 3.0], (3,))]
        scales, zeros = torch.tensor([0.03, 0.07], dtype=torch.float64), torch.tensor([120, 3])
        quantised = [
            torch.quantize_per_tensor(noise, 0.03, -5, torch.qint8),
            torch.quantize_per_channel(noise, scales, zeros, 0, torch.quint8),
        ]
        data = write([sparse, quantised])
    expected = [[x.to_dense() for x in sparse], [x.dequantize() for x in quantised]]
    assert exactly(load_bytes(data)) == exactly(expected)


def test_a_sparse_index_out_of_range_is_refused():
    records = unzipped(torch_bytes(torch.eye(2).to_sparse()))
    records["archive/data/0"] = np.array([0, -1, 0, 1]).tobytes()
    with pytest.raises(jt.CheckpointError, match="indices of a sparse tensor"):
        load_bytes(zipped(records))


def test_a_tensor_is_not_derived_from_a_derived_one():
    def copied(tensor):
        rebuild = torch._utils._rebuild_device_tensor_from_cpu_tensor
        return Call(rebuild, tensor, torch.float16, "xla:0", False)

    assert exactly(load_bytes(torch_bytes(copied(torch.ones(1))))) == exactly(torch.ones(1).half())
    with pytest.raises(jt.CheckpointError, match="not a stored tensor"):
        load_bytes(torch_bytes(copied(copied(torch.ones(1)))))


@both_formats
def test_a_whole_module_gives_its_state_dict(write):
    module = torch.nn.Sequential(torch.nn.Linear(2, 3, bias=False), torch.nn.BatchNorm1d(3))
    module.register_buffer("unsaved", torch.ones(1), persistent=False)
    with pytest.warns(UserWarning, match="torch.nn.modules.container.Sequential"):
        loaded = load_bytes(write(module))
    assert exactly(loaded.state_dict()) == exactly(module.state_dict())


def test_a_meta_tensor_is_a_placeholder():
    with pytest.warns(UserWarning, match="meta"):
        loaded = load_bytes(torch_bytes([torch.ones(2, device="meta"), torch.ones(2)]))
    assert not isinstance(loaded[0], jt.Var)
    assert loaded[1].tolist() == [1, 1]


def test_torchscript_is_refused_by_name():
    with warnings.catch_warnings(action="ignore"):
        torch.jit.save(torch.jit.trace(torch.nn.ReLU(), torch.ones(1)), file := io.BytesIO())
    with pytest.raises(jt.CheckpointError, match="TorchScript"):
        load_bytes(file.getvalue())


@both_formats
@pytest.mark.parametrize(
    ("offset", "shape", "strides", "cause"),
    [
        (0, (4, 3), (3, 1), "past the end"),
        (9, (2,), (1,), "past the end"),
        (5, (2,), (-1,), "negative"),
        (-1, (2,), (1,), "negative"),
        (0, (2, 2), (1,), "strides"),
        (0, (1 << 20, 1 << 20), (0, 0), "limit"),
    ],
)
def test_a_view_outside_its_storage_is_refused(write, offset, shape, strides, cause):
    storage = torch.ones(10)._typed_storage()
    view = Call(torch._utils._rebuild_tensor_v2, storage, offset, shape, strides, 0, OrderedDict())
    with pytest.raises(jt.CheckpointError, match=cause):
        load_bytes(write(view))


def test_complex_and_float8_can_be_cast(device):
    values = torch.tensor([[0.5, -448.0, 3.0]])
    content = [values.to(torch.float8_e4m3fn), torch.complex(values, -values).cdouble()]
    small, number = load_bytes(torch_bytes(content))
    assert (small.dtype, small.shape) == ("float8_e4m3fn", [1, 3])
    assert exactly(small.float32() + 0) == exactly(values)
    assert exactly(small.cast("bfloat16")) == exactly(values.bfloat16())
    assert exactly([number.real, number.imag]) == exactly([values.double(), -values.double()])
    with pytest.raises(jt.DTypeError, match="imaginary"):
        number.float32()
    layer = nn.Linear(3, 1, bias=False)
    layer.load_parameters({"weight": small})
    assert exactly(layer.weight) == exactly(values)


def test_a_module_loads_a_file_and_trains(device, tmp_path):
    theirs, x = torch.nn.Linear(3, 2), torch.ones(4, 3)
    torch.save(theirs.state_dict(), tmp_path / "linear.pth")
    ours = nn.Linear(3, 2)
    ours.load(tmp_path / "linear.pth")
    jt.optim.SGD(ours.parameters(), 0.5).step(ours(jt.array(x.numpy())).sum())
    np.testing.assert_allclose(ours.weight.numpy(), theirs.weight.detach() - 2, rtol=1e-6)


def test_pytorch_is_not_imported(tmp_path):
    torch.save({"w": torch.nn.Parameter(torch.ones(2))}, tmp_path / "in.pth")
    code = (
        "import sys; sys.modules['torch'] = None; import jitloom as jt; "
        "jt.save(jt.load(sys.argv[1]), sys.argv[1]); "
        "assert jt.load(sys.argv[1], weights_only=False)['w'].tolist() == [1, 1]"
    )
    subprocess.run([sys.executable, "-c", code, tmp_path / "in.pth"], check=True)

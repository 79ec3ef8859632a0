"""Storages: raw addresses, memory that NumPy or another process shares, and copies."""

import copy
import ctypes
import io
import mmap
import pickle

import numpy as np
import pytest
from differential import agree
from processes import run

import jitloom as jt
import jitloom.torch
from jitloom._engine.backends import device_named


def poke(x, *numbers):
    source = np.float32(numbers)
    ctypes.memmove(x.data_ptr(), source.ctypes.data, source.nbytes)


def peek(address, count):
    return list((ctypes.c_float * count).from_address(address))


def a_write_to_an_address_reaches_views_but_no_copy(torch, n):
    x = torch.ones(2, n) * 2
    row, clone, earlier = x[1], x.clone(), x + 1
    row.sum().item()
    poke(x[1, 1:], 7, 8)
    return x[:, :4], row[:4], clone[:, :4], earlier[:, :4]


def an_address_stays_and_is_the_storages_alone(torch, n):
    x, others = torch.zeros(n), []
    address = x.data_ptr()
    for _ in range(3):
        others += [x.clone(), x + 1]
        x.add_(1)
        others[-1].tolist()
    taken = [each.data_ptr() for each in others]
    facts = x.data_ptr() == address, address in taken, x.numpy().ctypes.data == address
    return facts, peek(address, 2), [each[:2] for each in others]


def an_address_follows_the_strides(torch, n):
    x = torch.arange(2.0 * n).reshape(2, n).t() * 1
    return x.stride(), peek(x.data_ptr(), 3), x[2, 1].data_ptr() - x.data_ptr()


def a_packed_weight_follows_its_address_and_its_array(torch, n):
    array = np.ones((128, 128), "f")
    weights, x = [torch.ones(128, 128) * 1, torch.from_numpy(array)], torch.ones(32, 128)
    before = [(x @ weight).max().item() for weight in weights * 3]
    poke(weights[0], 5)
    array[0, 0] = 9
    return before, [(x @ weight).max().item() for weight in weights]


def the_last_write_of_an_array_that_has_gone_is_kept(torch, n):
    array = np.zeros(n, "f")
    x = torch.from_numpy(array)
    earlier = [x + 1, x + 2]
    array[0] = 5
    address = x.data_ptr()
    del array
    x.add_(1)
    return x[:2], [each[:2] for each in earlier], x.data_ptr() == address


def an_array_outlives_its_tensor(torch, n):
    array = (torch.ones(n) * 3).numpy()
    others = [(torch.ones(n) * k).numpy() for k in range(4)]
    return array[-2:], others[1][-2:]


def arrays_of_every_view_share(torch, n):
    x = torch.zeros(4, n)
    x.diagonal(1).numpy()[:] = 1
    x.unfold(0, 2, 2).numpy()[1, 0] = 2
    x[0].expand(3, n).numpy()[2, 3] = 3
    x.as_strided((2, 2), (n, 1), 2).numpy()[1, 1] = 4
    return x[:, :5]


def complex_tensors_share(torch, n):
    z = torch.zeros(2, n, dtype=torch.complex64)
    column = z[:, 1]
    z.t().numpy()[1, 0] = 1 + 2j
    poke(z[1], 3, 4)
    pairs = torch.zeros(n, 2)
    torch.view_as_complex(pairs).numpy()[0] = 5 + 6j
    return z[:, :2], column, pairs[0], z.view(torch.float32)[:, :4]


def rows_of_a_shared_array_are_taken_as_it_is_now(torch, n):
    array = np.arange(3.0 * n).reshape(n, 3)
    x = torch.from_numpy(array)
    first = x[torch.tensor([1, -1])]
    array[1] = 0
    return first, x[torch.tensor([0]) + 1]


def an_optimiser_writes_to_shared_weights(torch, n):
    array = np.ones((2, n), "f")
    weights = [torch.nn.Parameter(x) for x in (torch.from_numpy(array)[1], torch.ones(2))]
    optimizer = torch.optim.SGD(weights, 0.25, momentum=0.5)
    for _ in range(3):
        optimizer.zero_grad()
        sum(x.square().sum() for x in weights).backward()
        optimizer.step()
        array[1, 0] = 1
    return array[:, :2], weights[1]


def a_deep_copy_keeps_views_and_strides(torch, n):
    x = torch.zeros(3, n)
    copied = copy.deepcopy([x.t()[1:], x, x.detach(), x[1].expand(2, n)])
    copied[1].add_(torch.arange(3.0)[:, None])
    layouts = [(each.stride(), each.storage_offset()) for each in copied]
    return [each[:2, :3] for each in (*copied, x)], layouts


def a_deep_copy_keeps_a_view_in_another_dtype(torch, n):
    x = torch.ones(2, n)
    floats, integers = copy.deepcopy([x, x.view(torch.int32)[1]])
    floats[1, 0] = 0
    return integers[:2], x[:, 0]


def a_deep_copy_keeps_a_part_in_another_dtype_and_back(torch, n):
    x = torch.ones(2, n)
    originals = [x[1, 1:].view(torch.int32), x, x.view(torch.uint8).view(torch.float32)]
    integers, floats, back = copy.deepcopy(copy.deepcopy(originals))
    floats[1, 1] = 0
    return integers[:2], back[:, :2], x[:, 1]


def saved(torch, content):
    torch.save(content, file := io.BytesIO())
    file.seek(0)
    return torch.load(file)


def a_file_keeps_a_view_in_another_dtype_and_back(torch, n):
    x = torch.ones(2, n)
    back, whole = saved(torch, [x[1].view(torch.uint8).view(torch.float32)[1:], x])
    whole[1, 1] = 0
    return back[:2], back.storage_offset(), saved(torch, x.view(torch.int32).t())[:2]


def shared_memory_takes_a_view_in_another_dtype_along(torch, n):
    x = torch.ones(2, n)
    integers = x[1].view(torch.int32)
    x.share_memory_()[1, 0] = 0
    return integers[:2], integers.is_shared()


def a_result_goes_to_the_storage_of_an_empty_out(torch, n):
    x = torch.zeros(n)
    torch.add(torch.ones(2), 1, out=x[1:1])
    return x[:4]


def a_pickle_keeps_the_order_of_axes(torch, n):
    return pickle.loads(pickle.dumps(torch.ones(2, n).t())).stride()


def resizing_keeps_the_storage(torch, n):
    x = torch.zeros(n)
    front = x[:2]
    x.resize_(2, 2).add_(1)
    x.resize_(n).add_(1)
    x.resize_(2, n)[0].add_(1)
    return front, x[0, :5], x.untyped_storage().nbytes()


def tensors_are_set_on_a_storage(torch, n):
    x = torch.zeros(2, n)
    storage = x[1].untyped_storage()
    part = torch.empty(0).set_(storage, 1, (2, 2), (1, n))
    part.copy_(torch.tensor([[1.0, 2], [3, 4]]))
    whole = torch.empty(0, dtype=torch.int32).set_(storage)
    whole[0] = 0x3F800000
    facts = storage is x.untyped_storage(), storage.nbytes(), storage.data_ptr() == x.data_ptr()
    return x[:, :3], part.stride(), facts, storage[3], whole.shape


def a_strided_view_of_a_leaf_that_is_a_view_has_its_gradient(torch, n):
    leaf = torch.arange(n * 1.0)[3:].requires_grad_()
    view = leaf.as_strided([2, 2], [1, 1], 2)
    view.square().sum().backward()
    return view, leaf.grad[:3]


def subscripts_of_booleans_copy(torch, n):
    x = torch.zeros(n)
    for subscript in (True, (True, slice(2)), torch.tensor(True)):
        x[subscript].add_(1)
    return x[:3]


PROGRAMS = [
    a_write_to_an_address_reaches_views_but_no_copy,
    an_address_stays_and_is_the_storages_alone,
    an_address_follows_the_strides,
    a_packed_weight_follows_its_address_and_its_array,
    the_last_write_of_an_array_that_has_gone_is_kept,
    an_array_outlives_its_tensor,
    arrays_of_every_view_share,
    complex_tensors_share,
    rows_of_a_shared_array_are_taken_as_it_is_now,
    an_optimiser_writes_to_shared_weights,
    a_deep_copy_keeps_views_and_strides,
    a_deep_copy_keeps_a_view_in_another_dtype,
    a_deep_copy_keeps_a_part_in_another_dtype_and_back,
    a_file_keeps_a_view_in_another_dtype_and_back,
    shared_memory_takes_a_view_in_another_dtype_along,
    a_result_goes_to_the_storage_of_an_empty_out,
    a_pickle_keeps_the_order_of_axes,
    resizing_keeps_the_storage,
    tensors_are_set_on_a_storage,
    a_strided_view_of_a_leaf_that_is_a_view_has_its_gradient,
    subscripts_of_booleans_copy,
]


@pytest.mark.parametrize("size", [6, 5000])
@pytest.mark.parametrize("program", PROGRAMS, ids=lambda program: program.__name__)
def test_storage_behaves_as_in_pytorch(program, size):
    with jt.flag_scope(device="cpu" if size > 6 else "reference"):
        agree(lambda torch: program(torch, size))


def uploads(monkeypatch):
    device, sizes = device_named("cpu"), []
    upload = device.upload
    monkeypatch.setattr(device, "upload", lambda x, dtype: sizes.append(x.size) or upload(x, dtype))
    return sizes


def test_weights_from_safetensors_are_read_and_updated_in_place(tmp_path, monkeypatch):
    """It cuts them from a file's storage, and libraries then ask for their addresses."""
    torch, path = jitloom.torch, tmp_path / "weights"
    np.ones(3 * 128 * 128, "f").tofile(path)
    file = torch.UntypedStorage.from_file(path, nbytes=path.stat().st_size)
    cuts = [file[n << 16 : (n + 1) << 16] for n in range(3)]
    loaded = [torch.asarray(x, dtype=torch.uint8).view(torch.float32).view(128, 128) for x in cuts]
    weights, x = [torch.nn.Parameter(each[...]) for each in loaded], torch.ones(2, 128)
    addresses = [weight.data_ptr() for weight in weights]
    del file, cuts, loaded
    path.write_bytes(b"")
    optimizer, copied, before = torch.optim.SGD(weights, 0.25), uploads(monkeypatch), jt.stats()
    for _ in range(2):
        optimizer.zero_grad()
        sum((x @ weight).sum() for weight in weights).backward()
        optimizer.step()
    assert (copied, (jt.stats() - before).flushes) == ([], 2)
    assert [(x._base, x.data_ptr()) for x in weights] == [(None, each) for each in addresses]
    assert [peek(each, 1) for each in addresses] == [[0]] * 3


def test_weights_that_numpy_still_reaches_are_not_copied_at_each_step(monkeypatch):
    torch, arrays = jitloom.torch, [np.ones((128, 128), "f") for _ in range(3)]
    weights, x = [torch.from_numpy(each).requires_grad_() for each in arrays], torch.ones(2, 128)
    optimizer, copied, before = torch.optim.SGD(weights, 0.25), uploads(monkeypatch), jt.stats()
    for _ in range(4):
        optimizer.zero_grad()
        sum((x @ weight).sum() for weight in weights).backward()
        optimizer.step()
    assert (len(copied), (jt.stats() - before).flushes) == (3, 4)
    assert [each.max() for each in arrays] == [-1] * 3


def test_the_array_of_a_large_result_is_no_copy():
    y = jitloom.torch.ones(1 << 16) * 2
    y.sum().item()
    address = y._stored.memory.address
    assert y.numpy().ctypes.data == address


def test_no_kernel_reads_past_the_end_of_borrowed_memory():
    code = f"""
import ctypes, mmap, numpy as np, jitloom.torch as torch
pages = np.frombuffer(mmap.mmap(-1, 3 * {mmap.PAGESIZE}), np.uint8)
guard = ctypes.c_void_p(pages.ctypes.data + 2 * {mmap.PAGESIZE})
assert not ctypes.CDLL(None).mprotect(guard, 1, 0)
array = pages[: 2 * {mmap.PAGESIZE}].view("f")[-33 * 35 :].reshape(33, 35)
array[:] = 1
x = torch.from_numpy(array)
del array, pages
print((x @ x.t()).max().item())"""
    assert run(code) == "35.0"


def test_a_var_shares_the_array_that_it_reuses_until_it_is_assigned():
    array = np.zeros(3)
    x = jt.reuse_np_array(array)
    earlier = x + 1
    array[0] = 5
    assert (x.tolist(), earlier.tolist(), x.dtype) == ([5, 0, 0], [1, 1, 1], "float64")
    x += 1
    assert (x.tolist(), array.tolist()) == ([6, 1, 1], [5, 0, 0])


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_processes_write_to_the_tensors_that_they_are_given(method, tmp_path):
    (program := tmp_path / "program.py").write_text(f"""
import jitloom.torch as torch

def work(table, part, rank):
    for _ in range(50):
        table.index_add_(0, torch.tensor([rank]), torch.ones(1, 2))
    part.get().add_(1 + 1j)

if __name__ == "__main__":
    context = torch.multiprocessing.get_context({method!r})
    table, z, parts = torch.zeros(2, 2).share_memory_(), torch.zeros(3) * 1j, context.SimpleQueue()
    workers = [context.Process(target=work, args=(table, parts, rank)) for rank in range(2)]
    for rank, worker in enumerate(workers):
        worker.start()
        parts.put(z[rank + 1])
    for worker in workers:
        worker.join()
    print(table.tolist(), z.tolist(), z.is_shared(), z.clone().is_shared())
""")
    found = run(f"import runpy; runpy.run_path({str(program)!r}, run_name='__main__')")
    assert found == "[[50.0, 50.0], [50.0, 50.0]] [0j, (1+1j), (1+1j)] True False"


@pytest.mark.parametrize("way", ["item", "tensor", "numpy", "address"])
def test_cutting_from_a_private_file_keeps_what_was_written_to_it(way, tmp_path):
    """Its pages are given back after each cut, unless they may hold writes."""
    torch, path = jitloom.torch, tmp_path / "bytes"
    path.write_bytes(bytes(1 << 17))
    file = torch.UntypedStorage.from_file(path, nbytes=1 << 17)
    if way == "item":
        file[5] = 7
    elif way == "address":
        ctypes.memset(file.data_ptr() + 5, 7, 1)
    else:
        over = torch.empty(0, dtype=torch.uint8).set_(file)
        (over if way == "tensor" else over.numpy())[5] = 7
        del over
    assert [file[4:7].tolist() for _ in range(2)] == [[0, 7, 0]] * 2

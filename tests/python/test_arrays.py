"""The collectives on NumPy arrays and other DLPack tensors."""

import functools
import gc
import itertools
import os
import signal
import sys
import tracemalloc
import weakref
from pathlib import Path

import numpy as np
import pytest
import torch
from numpy.testing import assert_array_equal

import ringleader
from ranks import ROOT, make_launcher_command, run_command, run_job
from ringleader import ArgumentError, MismatchError

# The second length exceeds a chunk, and the limit of the logarithmic schedules.
LENGTHS = [5, 70_001]
SETTINGS = [{}, {"link": "quic"}, {"algorithm": "ring"}, {"algorithm": "log"}, {"algorithm": "direct"}]


def make_values(rank, length, dtype=np.float32):
    return ((np.arange(length) * (rank + 2) + rank) % 7).astype(dtype)


def make_all_values(comm, length, dtype=np.float32):
    return np.stack([make_values(rank, length, dtype) for rank in range(comm.size)])


def test_join_without_settings_has_world_size_1():
    with ringleader.join() as comm:
        data = np.arange(3.0)
        comm.all_reduce(data, "mean")
        assert (comm.rank, comm.size, comm.name, data.tolist()) == (0, 1, "world", [0, 1, 2])
    with pytest.raises(ringleader.ClosedError):
        comm.barrier()


def test_invalid_settings_raise_setting_error():
    with pytest.raises(ringleader.SettingError, match='unknown setting "wrold_size"'):
        ringleader.join(wrold_size=2)
    with pytest.raises(ringleader.SettingError, match="needs a coordinator"):
        ringleader.join(world_size=2)
    with pytest.raises(ringleader.SettingError, match="needs at least 32"):
        ringleader.join(token="short")


def test_all_reduce_supports_all_dtypes_and_ops():
    arithmetic_ops = {"sum": np.add, "product": np.multiply, "min": np.minimum, "max": np.maximum}
    bitwise_ops = {"and": np.bitwise_and, "or": np.bitwise_or, "xor": np.bitwise_xor}
    cases = [(dtype, arithmetic_ops) for dtype in ("f2", "f4", "f8")]
    cases += [
        (dtype, arithmetic_ops | bitwise_ops)
        for dtype in ("i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8", "?")
    ]
    cases += [(dtype, {"sum": np.add}) for dtype in ("c8", "c16")]

    def run_rank(comm):
        for dtype, reductions in cases:
            inputs = make_all_values(comm, 33, dtype) * (1 + 2j if dtype[0] == "c" else True)
            for op, function in reductions.items():
                data = inputs[comm.rank].copy()
                comm.all_reduce(data, op)
                assert_array_equal(data, function.reduce(inputs, dtype=dtype), f"{op} of {dtype}")

    run_job(3, run_rank)


@pytest.mark.parametrize("world_size", [1, 2, 3])
@pytest.mark.parametrize("layout", ["array", "list", "strided list"])
def test_block_collectives_accept_arrays_and_lists(world_size, layout):
    def make_blocks(rows):
        if layout == "strided list":
            return list(np.asfortranarray(rows))
        return [row.copy() for row in rows] if layout == "list" else rows.copy()

    def run_rank(comm):
        rank, root = comm.rank, comm.size - 1
        non_root_operand = None if layout == "array" else []
        for length, dtype in itertools.product(LENGTHS, ["f4", "c8"]):
            rows = make_all_values(comm, length, dtype)
            local_buffer, output = np.zeros_like(rows[0]), make_blocks(rows * 0)
            comm.all_gather(rows[rank], output)
            assert_array_equal(output, rows)

            output = make_blocks(rows * 0)
            comm.gather(rows[rank], output if rank == root else non_root_operand, root)
            assert_array_equal(output, rows * (rank == root))

            comm.scatter(make_blocks(rows) if rank == root else non_root_operand, local_buffer, root)
            assert_array_equal(local_buffer, rows[rank])

            comm.reduce_scatter(make_blocks(rows + rank), local_buffer)
            assert_array_equal(local_buffer, rows[rank] * world_size + sum(range(world_size)))

            comm.all_to_all(make_blocks(rows + 10 * rank), output)
            assert_array_equal(output, [rows[rank] + 10 * sender for sender in range(world_size)])

    run_job(world_size, run_rank)


@pytest.mark.parametrize("settings", SETTINGS, ids=str)
def test_list_is_one_call_and_matches_array(settings):
    def run_rank(comm):
        rank = comm.rank

        def make_blocks(rows):
            return [row.copy() for row in rows] if rank != 1 else rows.copy()

        for length in LENGTHS:
            rows, call_count = make_all_values(comm, length), comm.total_calls
            output, local_buffer = make_blocks(rows * 0), np.zeros_like(rows[0])
            comm.all_gather(rows[rank], output)
            assert_array_equal(output, rows)
            comm.reduce_scatter(make_blocks(rows), local_buffer)
            assert_array_equal(local_buffer, 3 * rows[rank])
            comm.scatter(make_blocks(rows) if rank == 0 else None, local_buffer)
            assert_array_equal(local_buffer, rows[rank])
            comm.all_to_all(make_blocks(rows), output, counts=[length] * 3, receive_counts=[length] * 3)
            assert_array_equal(output, [rows[rank]] * 3)
            # Outputs that share memory on one rank do not affect the others.
            comm.all_gather(rows[rank], [local_buffer] * 3 if rank == 0 else output)
            if rank != 0:
                assert_array_equal(output, rows)
            assert comm.total_calls == call_count + 5

    run_job(3, run_rank, **settings)


@pytest.mark.parametrize("count_scale", [1, 40_000])
def test_collectives_support_uneven_blocks(count_scale):
    def run_rank(comm):
        rank, counts = comm.rank, [2 * count_scale, 0, 3 * count_scale]
        expected_blocks = [make_values(peer_rank, count) for peer_rank, count in enumerate(counts)]
        full_buffer, block_list = (
            np.zeros(sum(counts), "f4"),
            [np.zeros_like(block) for block in expected_blocks],
        )
        comm.all_gather(expected_blocks[rank], full_buffer, counts=counts)
        comm.all_gather(expected_blocks[rank], block_list)
        assert_array_equal(full_buffer, np.concatenate(expected_blocks))
        assert_array_equal(np.concatenate(block_list), full_buffer)

        local_buffer = np.zeros_like(expected_blocks[rank])
        comm.reduce_scatter(expected_blocks, local_buffer)
        assert_array_equal(local_buffer, 3 * expected_blocks[rank])

        # Only rank 0 sends uneven blocks.
        sent = [
            np.full(counts[peer_rank] if rank == 0 else 1, 10 * rank + peer_rank) for peer_rank in range(3)
        ]
        received = [np.zeros(counts[rank] if sender == 0 else 1, int) for sender in range(3)]
        comm.all_to_all(sent, received)
        assert all((block == 10 * sender + rank).all() for sender, block in enumerate(received))

    run_job(3, run_rank)


@pytest.mark.parametrize("settings", SETTINGS, ids=str)
def test_inputs_may_overlap_outputs(settings):
    def run_rank(comm):
        rank = comm.rank
        for length, block_index, split in itertools.product(
            [5, 300_001], range(3), [lambda rows: rows, list]
        ):
            rows = make_all_values(comm, length)
            data = np.zeros_like(rows)
            data[block_index] = rows[rank]
            comm.all_gather(data[block_index], split(data))
            assert_array_equal(data, rows)

            comm.reduce_scatter(split(data), data[block_index])
            assert_array_equal(data[block_index], 3 * rows[rank])

            local_buffer = rows[rank].copy()
            comm.reduce_scatter([local_buffer] * 3, local_buffer)
            assert_array_equal(local_buffer, rows.sum(0))

            data = rows.copy()
            comm.all_to_all(split(data), split(data))
            assert_array_equal(data, [rows[rank]] * 3)

    run_job(3, run_rank, **settings)


VIEWS = {
    "offset": lambda base: base.reshape(-1)[7:-9],
    "strided": lambda base: base[1::2, ::3],
    "rows": lambda base: base[1:-1, 2:5, :],
    "transposed": lambda base: base[1:].transpose(2, 0, 1),
    "reversed": lambda base: base[::-1, 1, ::-2],
    "scalar": lambda base: base[1, 2, 3, ...],
    "empty": lambda base: base[:, :0],
}


@pytest.mark.parametrize("dtype", ["u1", "i2", "f4", "c16"])
def test_calls_on_views_preserve_adjacent_elements(dtype):
    def run_rank(comm):
        bases = make_all_values(comm, 4 * 6 * 5, dtype).reshape(2, 4, 6, 5)
        for (name, view), calls in itertools.product(VIEWS.items(), [comm, comm.start]):
            base, expected = bases[comm.rank].copy(), bases[comm.rank].copy()
            view(expected)[...] = view(bases[0]) + view(bases[1])
            calls.all_reduce(view(base))
            comm.wait_all()
            assert_array_equal(base, expected, name)

            # The ranks may use different strides.
            data = view(base) if comm.rank == 0 else view(bases[1]).copy()
            comm.broadcast(data, 1)
            view(expected)[...] = view(bases[1])
            assert_array_equal(data, view(expected), name)

            if comm.rank == 0:
                comm.start.receive(view(base), 1).wait()
                view(expected)[...] = view(bases[0])
                assert_array_equal(base, expected, name)
            else:
                comm.send(view(bases[0]), 0)

    run_job(2, run_rank)


def test_contiguous_arrays_are_not_copied():
    def get_peak_rss_bytes():
        with open("/proc/self/status") as status:
            return next(int(line.split()[1]) << 10 for line in status if line.startswith("VmHWM"))

    def run_rank(comm):
        local_buffer, blocks = np.ones(16 << 20, "f4"), [np.ones(16 << 20, "f4") for _ in range(2)]
        initial_peak_bytes = get_peak_rss_bytes()
        comm.all_reduce(local_buffer)
        comm.all_gather(local_buffer, blocks)
        comm.start.reduce_scatter(blocks, local_buffer).wait()
        assert local_buffer[-1] == 4
        assert get_peak_rss_bytes() - initial_peak_bytes < local_buffer.nbytes / 4

    run_job(2, run_rank)


class ImmutableArray:
    """Exports only an unversioned DLPack capsule, as a JAX array does."""

    def __init__(self, array):
        self.array = array

    def __dlpack__(self, stream=None):
        return self.array.__dlpack__()


class NumPy1Array(ImmutableArray):
    @property
    def __array_interface__(self):
        return self.array.__array_interface__


def test_legacy_and_torch_dlpack_producers_are_supported():
    def run_rank(comm):
        array, tensor = np.ones(3), torch.ones(3, dtype=torch.bfloat16, requires_grad=True)
        comm.all_reduce([NumPy1Array(array), tensor])
        assert array.tolist() == tensor.tolist() == [2, 2, 2]

        scales = torch.full((2,), 2.0**comm.rank).to(torch.float8_e8m0fnu)
        comm.broadcast(scales, 1)
        assert scales.float().tolist() == [2, 2]

    run_job(2, run_rank)


def test_immutable_array_is_only_an_input():
    def run_rank(comm):
        values, output = np.ones(4), np.zeros(4)
        immutable = ImmutableArray(values)
        for call in [
            lambda: comm.all_reduce(immutable),
            lambda: comm.all_reduce([immutable]),
            lambda: comm.all_reduce(output, output=immutable),
            lambda: comm.start.all_reduce(immutable).wait(),
            lambda: comm.all_gather(np.ones(2), immutable),
            lambda: comm.reduce_scatter(np.ones(8), immutable),
            lambda: comm.all_to_all(output, immutable),
            lambda: comm.receive(immutable),
        ]:
            with pytest.raises(ArgumentError, match=r"read-only.*all_reduce\(data, output="):
                call()
        comm.all_reduce(immutable, output=output)
        assert output.tolist() == [2] * 4
        comm.broadcast(immutable if comm.rank == 0 else output, 0)
        assert output[0] == 2 - comm.rank
        assert values.tolist() == [1] * 4

    run_job(2, run_rank)


def test_all_reduce_output_may_overlap_data():
    def run_rank(comm):
        for offset in (0, 1):
            base = np.arange(300_001.0)
            comm.all_reduce(base[:-1], output=base[offset:][:300_000])
            assert_array_equal(base[offset:][:300_000], 2 * np.arange(300_000))
        with pytest.raises(ArgumentError, match=r"shape of `data`, \[2, 3\], got \[3, 2\]"):
            comm.all_reduce(np.ones((2, 3)), output=np.ones((3, 2)))
        with pytest.raises(ArgumentError, match="`data` must be one array"):
            comm.all_reduce([base], output=base)

    run_job(2, run_rank)


def make_block_pair(block):
    return np.stack([block, block])


COLLECTIVES = {
    "all_reduce": lambda comm, data, **options: comm.all_reduce(data, **options),
    "fused": lambda comm, data, **options: comm.all_reduce([data, data.copy()], **options),
    "output": lambda comm, data, **options: comm.all_reduce(data, output=data.copy(), **options),
    "reduce": lambda comm, data, **options: comm.reduce(data, **options),
    "broadcast": lambda comm, data, **options: comm.start.broadcast(data, **options).wait(),
    "all_gather": lambda comm, data, **options: comm.all_gather(data, list(make_block_pair(data)), **options),
    "gather": lambda comm, data, **options: comm.gather(data, make_block_pair(data), **options),
    "scatter": lambda comm, data, **options: comm.scatter(make_block_pair(data), data, **options),
    "reduce_scatter": lambda comm, data, **options: comm.reduce_scatter(
        make_block_pair(data), data, **options
    ),
    "all_to_all": lambda comm, data, **options: comm.all_to_all(data, data.copy(), **options),
}


@pytest.mark.parametrize("name", COLLECTIVES)
def test_collectives_compare_complex_types_shapes_and_labels(name):
    def run_rank(comm):
        COLLECTIVES[name](comm, np.ones([(2, 1, 4), (2, 4)][comm.rank]), label="loss")
        for data, label in [
            ([np.ones(4, "c8"), np.ones(8, "f4")][comm.rank], None),
            (np.ones([(2, 4), (4, 2)][comm.rank]), None),
            (np.ones(4), ["loss", "accuracy"][comm.rank]),
            (np.ones(4), ["loss", None][comm.rank]),
        ]:
            with pytest.raises(MismatchError), comm.group("pair", [0, 1]) as group:
                COLLECTIVES[name](group, data, label=label)

    run_job(2, run_rank)


def test_collectives_compare_types_that_are_transferred_as_bytes():
    def run_rank(comm):
        with pytest.raises(MismatchError):
            comm.broadcast(torch.ones(4).to([torch.float8_e8m0fnu, torch.uint8][comm.rank]))

    run_job(2, run_rank)


RECEIVES = {
    "blocking": lambda comm, data: comm.receive(data, 0),
    "asynchronous": lambda comm, data: comm.start.receive(data, 0).wait(),
    "exchange": lambda comm, data: comm.exchange([], [(data, 0, 0)]),
}


@pytest.mark.parametrize("name", RECEIVES)
def test_receive_compares_complex_types(name):
    def run_rank(comm):
        with pytest.raises(MismatchError, match="complex"):
            if comm.rank == 0:
                comm.send(np.ones(4, "c8"), 1)
                # The eager send may have completed before rank 1 rejects it.
                comm.barrier()
            else:
                RECEIVES[name](comm, np.ones(8, "f4"))

    run_job(2, run_rank)


def test_invalid_arguments_are_rejected_and_group_stays_usable():
    def run_rank(comm):
        valid, read_only = np.ones(4), np.ones(4)
        read_only.flags.writeable = False
        for reason, call in {
            "not str": lambda: comm.all_reduce("text"),
            "not float": lambda: comm.all_reduce([1.0, 2.0]),
            "read-only": lambda: comm.all_reduce(read_only),
            "share memory": lambda: comm.all_reduce(torch.ones(1).expand(4)),
            "elements share memory": lambda: comm.all_reduce(torch.ones(4).unfold(0, 2, 1)),
            "`counts` must have at most": lambda: comm.all_gather(valid, valid, counts=range(10**12)),
            r"x\.\.\.$": lambda: comm.all_reduce(valid, "x" * 10**6),
            "`label` must have at most 1024 bytes": lambda: comm.barrier(label="x" * 1025),
            "lazy conjugate": lambda: comm.all_reduce(torch.ones(2, dtype=torch.cfloat).conj()),
            "all_reduce: .*(meta|Meta)": lambda: comm.all_reduce(torch.ones(2, device="meta")),
            "all_reduce: .*byte order": lambda: comm.all_reduce(np.ones(2, ">f4")),
            '"avg" is not one of': lambda: comm.all_reduce(valid, "avg"),
            "xor is not defined for f64": lambda: comm.all_reduce(valid, "xor"),
            "max is not defined for complex f64": lambda: comm.all_reduce(valid * 1j, "max"),
            "`root` must be non-negative, got -1": lambda: comm.broadcast(valid, -1),
            "root 2 is out of range": lambda: comm.broadcast(valid, 2),
            "output has 4 elements, expected 8": lambda: comm.all_gather(valid, np.ones(4)),
            "different types": lambda: comm.all_gather(valid, np.ones(8, "f4")),
            r"blocks of \[4\] elements": lambda: comm.all_gather(valid, [np.ones(4)]),
            "has 4 elements, expected": lambda: comm.all_gather(valid, valid, counts=[2**62, 2**62]),
            "two lists of 2": lambda: comm.all_to_all([valid], [valid]),
            "receive: the output is read-only": lambda: comm.receive(read_only, 0),
        }.items():
            with pytest.raises(ArgumentError, match=reason):
                call()
        comm.broadcast(read_only if comm.rank == 0 else valid, 0)
        comm.all_reduce(valid)
        assert valid.tolist() == [2] * 4

    run_job(2, run_rank)


def test_rejected_call_consumes_sequence_number():
    def run_rank(comm):
        if comm.rank == 1:
            with pytest.raises(ArgumentError):
                comm.all_reduce("text")
        with pytest.raises(MismatchError):
            comm.all_reduce(np.ones(4))

    run_job(2, run_rank)


def test_send_receive_and_exchange_transfer_data():
    def run_rank(comm):
        next_rank, previous_rank = (comm.rank + 1) % 3, (comm.rank - 1) % 3
        payload, receive_buffer = make_values(comm.rank, 500_000), np.zeros(500_002, "f4")
        send_handle = comm.start.send(payload, next_rank, tag=7)
        receipt = comm.receive(receive_buffer, tag=7)
        send_handle.wait()
        assert (receipt.source, receipt.count) == (previous_rank, 500_000)
        assert_array_equal(receive_buffer, [*make_values(previous_rank, 500_000), 0, 0])

        comm.exchange([(payload, previous_rank, 3)], [(receive_buffer[2:], next_rank, 3)])
        assert_array_equal(receive_buffer[2:], make_values(next_rank, 500_000))

    run_job(3, run_rank)


def test_handle_retains_arrays_until_completion():
    def run_rank(comm):
        data = np.ones(1000)
        weak_reference = weakref.ref(data)
        if comm.rank == 1:
            comm.receive(np.empty(0), 0)
        handle = comm.start.all_reduce(data)
        del data
        if comm.rank == 0:
            assert weak_reference() is not None
            assert not handle.is_done()
            with pytest.raises(TimeoutError):
                handle.wait(0.01)
            comm.send(np.empty(0), 1)
        assert handle.wait() is handle.wait() is None
        comm.barrier()
        gc.collect()
        assert handle.is_done()
        assert weak_reference() is None

    run_job(2, run_rank)


@pytest.mark.parametrize("stride", [1, 2])
def test_receive_with_dropped_handle_fills_array(stride):
    def run_rank(comm):
        data = np.zeros(8)[::stride]
        comm.start.receive(data, 1 - comm.rank)
        comm.barrier()
        comm.send(np.ones(len(data)), 1 - comm.rank)
        comm.wait_all()
        assert data.tolist() == [1] * len(data)

    run_job(2, run_rank)


def test_completed_sends_free_arrays_while_receive_is_pending():
    def run_rank(comm):
        if comm.rank == 1:
            for _ in range(500):
                comm.receive(np.empty(1 << 20, "u1"), 0)
                comm.send(np.empty(0), 0)
            return comm.send(np.empty(0), 0, tag=1)
        pending_receive, live_arrays = (
            comm.start.receive(np.empty(0), 1, tag=1),
            weakref.WeakValueDictionary(),
        )
        for index in range(500):
            live_arrays[index] = data = np.empty(1 << 20, "u1")
            comm.start.send(data, 1)
            comm.receive(np.empty(0), 1)
            assert len(live_arrays) < 10
        return pending_receive.wait().count

    run_job(2, run_rank)


def assert_resize_fails(tensor_or_storage, length):
    with pytest.raises(RuntimeError, match="not resizable"):
        tensor_or_storage.resize_(length)


REALLOCATIONS = {
    "data": lambda tensor: setattr(tensor, "data", torch.zeros(1)),
    "set_": lambda tensor: tensor.set_(torch.zeros(1)),
    "share_memory_": lambda tensor: tensor.share_memory_(),
    "resize_": lambda tensor: assert_resize_fails(tensor, 1 << 20),
    "storage": lambda tensor: assert_resize_fails(tensor.untyped_storage(), 0),
}


@pytest.mark.parametrize("reallocation", REALLOCATIONS)
def test_asynchronous_call_retains_torch_memory(reallocation):
    def run_rank(comm):
        tensor = torch.ones(2, 4096)
        if comm.rank == 1:
            comm.receive(np.empty(0), 0)
            comm.all_reduce(tensor[0])
            comm.send(tensor[1], 0)
            assert tensor[0].unique().tolist() == [2]
            return
        handles = [comm.start.all_reduce(tensor[0]), comm.start.receive(tensor[1], 1)]
        REALLOCATIONS[reallocation](tensor)
        unrelated_tensors = [torch.full((2, 4096), 7.0) for _ in range(32)]
        comm.send(np.empty(0), 1)
        for handle in handles:
            handle.wait()
        assert torch.stack(unrelated_tensors).unique().tolist() == [7]
        if reallocation != "share_memory_":
            assert len(tensor.resize_(1 << 20)) == 1 << 20

    run_job(2, run_rank)


def test_signal_during_wait_is_raised_and_releases_the_storage():
    def run_rank(comm):
        if comm.rank == 1:
            pids = np.zeros(1, "i8")
            comm.receive(pids, 0)
            os.kill(int(pids[0]), signal.SIGINT)
            return comm.send(torch.ones(4096), 0)
        signal.signal(signal.SIGINT, signal.default_int_handler)
        tensor = torch.zeros(4096)
        handle = comm.start.receive(tensor, 1)
        send_pid = functools.partial(comm.send, np.array([os.getpid()], "i8"), 1)
        with pytest.raises(KeyboardInterrupt):
            # No bytecode runs between the calls, so the signal is pending when the receive completes.
            list(map(type(send_pid).__call__, [send_pid, functools.partial(handle.wait)]))
        handle.wait()
        assert tensor.unique().tolist() == [1]
        assert tensor.untyped_storage().resize_(0).nbytes() == 0

    run_job(2, run_rank)


@pytest.mark.parametrize("kind", ["numpy", "shared", "mapped"])
def test_asynchronous_call_preserves_a_fixed_size_storage(kind, tmp_path):
    def run_rank(comm):
        tensor = {
            "numpy": lambda: torch.from_numpy(np.empty(4096, "f4")),
            "shared": lambda: torch.empty(4096).share_memory_(),
            "mapped": lambda: torch.from_file(str(tmp_path / str(comm.rank)), shared=True, size=4096),
        }[kind]().fill_(1)

        def get_properties():
            return (
                tensor.data_ptr(),
                tensor.is_shared(),
                tensor.untyped_storage().resizable(),
                tensor._version,
            )

        expected_properties, handle = get_properties(), comm.start.all_reduce(tensor)
        assert get_properties() == expected_properties
        handle.wait()
        assert get_properties() == expected_properties and tensor.unique().tolist() == [2]

    run_job(2, run_rank)


def test_share_memory_does_not_free_a_numpy_array_in_use():
    def run_rank(comm):
        if comm.rank == 1:
            comm.receive(np.empty(0), 0)
            return comm.all_reduce(torch.ones(4096))
        array = np.ones(4096, "f4")
        tensor, array = torch.from_numpy(array), weakref.ref(array)
        handle = comm.start.all_reduce(tensor)
        tensor.share_memory_()
        assert array() is not None
        comm.send(np.empty(0), 1)
        handle.wait()
        assert array() is None

    run_job(2, run_rank)


def test_calls_leak_no_python_objects():
    def run_rank(comm):
        def run_calls():
            for _ in range(2000):
                comm.start.all_reduce(np.ones(2)).wait()
                comm.all_reduce(torch.ones(2))

        run_calls()
        tracemalloc.start()
        run_calls()
        assert tracemalloc.get_traced_memory()[0] < 2000 * 8

    run_job(2, run_rank)


def test_spawn_runs_in_order_and_returns_or_raises():
    def run_rank(comm):
        data = np.ones(1)

        def double_and_sum():
            data[:] *= 2
            comm.all_reduce(data)
            return data[0]

        comm.start.all_reduce(data)
        assert comm.spawn(double_and_sum).wait() == 8
        with pytest.raises(ZeroDivisionError):
            comm.spawn(lambda: 1 / 0).wait()

    run_job(2, run_rank)


def test_group_split_and_grid_assign_expected_ranks():
    def run_rank(comm):
        def gather_global_ranks(group):
            ranks = np.zeros(group.size, int)
            group.all_gather(np.array(comm.rank), ranks)
            assert ranks.tolist() == group.global_ranks
            return ranks.tolist()

        pair, half = comm.group("pair", [3, 1]), comm.split("half", comm.rank // 2, -comm.rank)
        grid = comm.grid(data=2, tensor=2)
        return (
            pair and gather_global_ranks(pair),
            gather_global_ranks(half),
            gather_global_ranks(grid["data"]),
            gather_global_ranks(grid["tensor"]),
        )

    results = run_job(4, run_rank)
    assert results[0] == (None, [1, 0], [0, 2], [0, 1])
    assert results[3] == ([3, 1], [3, 2], [1, 3], [2, 3])


@pytest.mark.parametrize("backend", ["nccl", "native"])
def test_dlpack_tensors_work_with_mock_cuda(backend, tmp_path, monkeypatch):
    library = Path(os.environ.get("CARGO_TARGET_DIR", ROOT / "target")) / "debug/libringleader_mock.so"
    for name in ("libcuda.so", "libnccl.so.2"):
        (tmp_path / name).symlink_to(library.resolve(strict=True))
    monkeypatch.setenv("LD_LIBRARY_PATH", str(tmp_path))
    monkeypatch.setenv("RINGLEADER_NCCL_PATH", str(tmp_path))
    monkeypatch.setenv("RINGLEADER_BACKEND", backend)
    fallback_notice = (
        "[0] ringleader: GPU buffers go through host memory instead of NCCL: "
        "NCCL's minimum and maximum drop NaN\n"
    )
    command = make_launcher_command(2, sys.executable, ROOT / "tests/python/mock_gpu_rank.py")
    assert run_command(*command) == ("", fallback_notice if backend == "nccl" else "")


@pytest.mark.parametrize("length", [10, 300_000])
def test_fused_all_reduce_accepts_overlapping_arrays(length):
    def run_rank(comm):
        data = np.full(length, comm.rank + 1, np.float32)
        comm.all_reduce([data, data[1:], data])
        assert_array_equal(data, 3)

    run_job(2, run_rank)


def test_unsupported_compression_is_rejected():
    with ringleader.join() as comm:
        with pytest.raises(ringleader.ArgumentError, match="not one of bf16, int8"):
            comm.all_reduce(np.ones(2, np.float32), compress="zip")
        with pytest.raises(ringleader.ArgumentError, match="only an all_reduce of f32"):
            comm.all_reduce(np.ones(2, np.float64), compress="int8")
        with pytest.raises(ringleader.ArgumentError, match="different types"):
            comm.all_reduce([np.ones(2, np.float32), np.ones(2, np.int32)], compress="int8")

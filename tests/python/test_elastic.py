"""Tests of `step`, `commit` and `recover` in elastic jobs."""

import re
import sys

import numpy as np
import pytest

import ringleader
from ranks import COMMAND, ROOT, make_script_command, run_command, run_job


def test_initial_state_is_broadcast_from_rank_0():
    class Counter:
        def __init__(self, value):
            self.value = value

        def save(self):
            return bytes([self.value])

        def load(self, data):
            (self.value,) = data

    def run_with_object(comm):
        state = Counter(comm.rank + 5)
        return comm.step(state, lambda: state.value)

    def run_with_arrays(comm):
        base = np.full(4, comm.rank + 5)
        comm.recover([base[::2]])
        comm.commit()
        return base.tolist()

    assert run_job(2, run_with_object) == [5, 5]
    assert run_job(2, run_with_arrays) == [[5, 5, 5, 5], [5, 6, 5, 6]]


def test_mismatched_state_dtype_is_rejected():
    def run_rank(comm):
        with pytest.raises(ringleader.Error, match=r"does not match the local arrays \[2 x i32\]"):
            comm.step(np.ones(2, ["f4", "i4"][comm.rank]), lambda: None)

    run_job(2, run_rank)


@pytest.mark.parametrize(
    ("states", "reason"),
    [
        ([[np.ones(1), np.ones((2, 3))], [np.ones(1), np.ones((3, 2))]], "1 is 2 x 3 x f64 .* 3 x 2 x f64"),
        ([np.ones(4, "c8"), np.ones(8, "f4")], "0 is 4 x complex f32 .* 8 x f32"),
        ([[np.ones(2)], [np.ones(2), np.ones(0)]], "1 is missing .* 0 x f64"),
    ],
)
def test_mismatched_state_layout_is_rejected(states, reason):
    def run_rank(comm):
        with pytest.raises(ringleader.Error, match=reason):
            comm.step(states[comm.rank], lambda: None)

    run_job(2, run_rank)


def test_user_exceptions_propagate_unchanged():
    class FailingState:
        def save(self):
            raise OSError("disk full")

        def load(self, data):
            pass

    with ringleader.join() as comm:
        with pytest.raises(TypeError, match="`state` must be writable CPU arrays"):
            comm.step({"step": 1}, lambda: None)
        with pytest.raises(ZeroDivisionError):
            comm.step([], lambda: 1 / 0)
        assert comm.step([], lambda: 7) == 7
    with pytest.raises(OSError, match="disk full"):
        ringleader.join().step(FailingState(), lambda: None)


def test_step_is_applied_once_when_rank_is_killed():
    source = """
        import os, signal, sys, numpy as np, ringleader
        comm, steps, total = ringleader.join(), np.zeros(1, int), np.zeros(1, int)

        def run_step():
            if steps[0] == 4 and comm.rank == 0 and comm.size == 3:
                os.kill(os.getpid(), signal.SIGKILL)
            ones = np.ones(1, int)
            comm.all_reduce(ones)
            return ones

        while steps[0] < 10:
            count = comm.step([steps, total], run_step)
            total += count
            steps += 1
        sys.stdout.write(f"{total[0]} {comm.size} {comm.epoch}\\n")
    """
    output, _ = run_command(COMMAND, "run", "-n", "2:3", "--", *make_script_command(source))
    assert output.splitlines() == [f"{4 * 3 + 6 * 2} 2 2"] * 2


def test_example_recovers_with_replacement_rank():
    example = [sys.executable, ROOT / "examples/python/elastic.py", "--kill-at", 20, "--steps", 60]
    # With a minimum world size of 2 the surviving rank waits, regardless of the replacement's startup time.
    output, stderr = run_command(COMMAND, "run", "-n", "2:2", "--max-restarts", 1, "--", *example)
    assert "was killed by SIGKILL; replacing it" in stderr
    assert re.search(r"epoch 2: rank \d of 2 starts at step 20", output)
    first_loss, last_loss = (float(re.search(rf"step {step}: loss (\S+)", output)[1]) for step in (0, 50))
    assert last_loss < first_loss / 2
    checksums = re.findall(r"done, weights (\w+)", output)
    assert len(checksums) == 2
    assert checksums[0] == checksums[1]


def test_example_loss_with_compression_matches_uncompressed():
    def run_training(*flags):
        example = [sys.executable, ROOT / "examples/python/elastic.py", "--steps", 201, *flags]
        # Ranks without shared memory are treated as separate hosts, so compression applies.
        output, _ = run_command(COMMAND, "run", "-n", 2, "--link", "quic", "--", *example)
        (checksum,) = set(re.findall(r"done, weights (\w+)", output))
        return [float(loss) for loss in re.findall(r"loss (\S+)", output)], checksum

    uncompressed_losses, checksum = run_training()
    assert uncompressed_losses[-1] < uncompressed_losses[0] / 8
    for compression in ("bf16", "int8"):
        losses, compressed_checksum = run_training("--compress", compression)
        assert compressed_checksum != checksum
        assert losses == pytest.approx(uncompressed_losses, rel=0.02)

"""Data-parallel training that recovers from rank failures without a checkpoint.

    ringleader run -n 2:4 --max-restarts 1 -- python elastic.py --kill-at 200

Kill any rank, or use `--kill-at`. The surviving ranks retry the interrupted step, and one of them sends the
weights and optimizer state to the replacement rank. The global batch is independent of the world size, so
the trained model is too, except for rounding.
"""

import argparse
import hashlib
import io
import os
import signal
import sys
import time

import torch
from torch import nn

import ringleader

BATCH_SIZE = 96


class TrainingState:
    """The state that is sent to a joining rank."""

    def __init__(self) -> None:
        self.step = 0
        torch.manual_seed(0)
        self.model = nn.Sequential(nn.Linear(16, 256), nn.ReLU(), nn.Linear(256, 1))
        self.optimizer = torch.optim.SGD(self.model.parameters(), lr=0.005, momentum=0.9)

    def save(self) -> bytes:
        data = io.BytesIO()
        torch.save((self.step, self.model.state_dict(), self.optimizer.state_dict()), data)
        return data.getvalue()

    def load(self, data: bytes) -> None:
        self.step, model, optimizer = torch.load(io.BytesIO(data), weights_only=True)
        self.model.load_state_dict(model)
        self.optimizer.load_state_dict(optimizer)


def print_line(line: str) -> None:
    """Prints `line` with a single write, so that the output of different ranks is not interleaved."""
    os.write(sys.stdout.fileno(), f"{line}\n".encode())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--steps", type=int, default=1000)
    parser.add_argument("--kill-at", type=int, metavar="STEP", help="the last rank kills itself in this step")
    parser.add_argument("--compress", choices=["bf16", "int8"], help="gradient format between hosts")
    args = parser.parse_args()

    # The job blocks on a rank as soon as it joins, so do slow initialization before `join`.
    state = TrainingState()
    comm, epoch = ringleader.join(), None

    def compute_gradients() -> torch.Tensor:
        """Must not modify `state`, because the step may be retried with a different set of ranks."""
        if state.step == args.kill_at and comm.rank == comm.size - 1 and comm.epoch == epoch:
            os.kill(os.getpid(), signal.SIGKILL)
        batch = torch.randn(BATCH_SIZE, 16, generator=torch.Generator().manual_seed(state.step))
        inputs = batch[comm.rank :: comm.size]
        loss = (state.model(inputs) - inputs.relu().sum(1, keepdim=True)).square().sum() / BATCH_SIZE
        state.optimizer.zero_grad()
        loss.backward()
        time.sleep(0.01)  # Simulates a larger model, so that there is time to kill a rank.
        weights = state.model.parameters()
        comm.all_reduce(
            [weight.grad for weight in weights if weight.grad is not None], compress=args.compress
        )
        comm.all_reduce(loss)
        return loss

    while state.step < args.steps:
        loss = comm.step(state, compute_gradients)
        if epoch != comm.epoch:
            epoch = comm.epoch
            print_line(f"epoch {epoch}: rank {comm.rank} of {comm.size} starts at step {state.step}")
        if comm.rank == 0 and state.step % 50 == 0:
            print_line(f"step {state.step}: loss {loss:.4f}")
        # The step is committed, so every surviving rank applies it.
        state.optimizer.step()
        state.step += 1

    weights = nn.utils.parameters_to_vector(state.model.parameters()).tolist()
    print_line(f"rank {comm.rank} done, weights {hashlib.sha256(repr(weights).encode()).hexdigest()[:16]}")
    comm.close()


if __name__ == "__main__":
    main()

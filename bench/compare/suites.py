"""The benchmark suites and their target speed ratios. To add a comparison, add an entry to `SUITES`."""

import math
import random
from dataclasses import dataclass
from enum import Enum

from .network import Layout

KIB, MIB = 1 << 10, 1 << 20

RINGLEADER = "Ringleader"
OPEN_MPI, MPICH, INTEL_MPI, GLOO = ALL_PEERS = ("Open MPI", "MPICH", "Intel MPI", "Gloo")
BEST_PEER = "the best peer"
F32_BASELINE = "Ringleader's f32"


class Interface(Enum):
    """The API through which Ringleader is called. MPI is always called from C, and Gloo through PyTorch."""

    RUST = "Rust"
    NUMPY = "NumPy"
    PYTORCH = "PyTorch"
    CANDLE = "candle"


class Aggregation(Enum):
    MEAN = "geometric mean"
    MIN = "worst size"


@dataclass(frozen=True)
class Target:
    """A minimum speed ratio that each operation and dtype of a suite must reach."""

    baseline: str
    """A peer library's name, `BEST_PEER` or `F32_BASELINE`."""
    ratio: float
    aggregation: Aggregation = Aggregation.MIN
    sizes: tuple[int, float] = (0, math.inf)
    """The inclusive range of sizes, in bytes, to which the target applies."""


@dataclass(frozen=True)
class Suite:
    name: str
    title: str
    layout: Layout
    peers: tuple[str, ...]
    sizes: tuple[int, ...]
    targets: tuple[Target, ...] = ()
    ops: tuple[str, ...] = ("all_reduce",)
    dtypes: tuple[str, ...] = ("f32",)
    is_default: bool = False
    link: str = "quic"
    compress: str | None = None
    interface: Interface = Interface.RUST

    def get_extra_flags(self) -> tuple[str, ...]:
        link = () if self.link == "quic" else ("--link", self.link)
        return (*link, "--compress", self.compress) if self.compress else link


def generate_random_size(min_size: int, max_size: int) -> int:
    """Returns a size that differs per run, so that no implementation can be tuned to the measured sizes."""
    return random.randrange(min_size, max_size, 8)


ONE_HOST, TWO_HOSTS = Layout((2,)), Layout((1, 1))
NETWORK_PEERS = (OPEN_MPI, GLOO)
# Excludes MPICH, which spins for full time slices when oversubscribed, even if configured to yield.
YIELDING_PEERS = (OPEN_MPI, INTEL_MPI, GLOO)
BASE_SIZES = (8, 8 * KIB, 256 * KIB, 4 * MIB, 64 * MIB)
EXTENDED_SIZES = tuple(
    sorted((*BASE_SIZES, generate_random_size(KIB, 8 * KIB), generate_random_size(256 * KIB, 4 * MIB)))
)
OTHER_OPS = ("reduce", "broadcast", "all_gather", "gather", "scatter", "reduce_scatter", "all_to_all")
DOUBLE_SPEED_TARGETS = (Target(BEST_PEER, 2, Aggregation.MEAN), Target(BEST_PEER, 1))

SUITES = (
    Suite(
        "2-ranks",
        "One host, 2 ranks",
        ONE_HOST,
        ALL_PEERS,
        (*EXTENDED_SIZES, 256 * MIB),
        DOUBLE_SPEED_TARGETS,
        is_default=True,
    ),
    *(
        Suite(
            f"{ranks}-ranks",
            f"One host, {ranks} ranks",
            Layout((ranks,)),
            YIELDING_PEERS,
            EXTENDED_SIZES,
            DOUBLE_SPEED_TARGETS,
        )
        for ranks in (3, 4, 8)
    ),
    *(
        Suite(
            f"{ranks}-cores",
            f"One host, {ranks} ranks with a core each",
            Layout((ranks,), min_cores=ranks),
            (GLOO,),
            BASE_SIZES,
        )
        for ranks in (4, 8, 16)
    ),
    Suite(
        "operations",
        "One host, 2 ranks, the other operations",
        ONE_HOST,
        ALL_PEERS,
        EXTENDED_SIZES,
        (Target(BEST_PEER, 1.3, Aggregation.MEAN), Target(BEST_PEER, 0.9)),
        ops=(*OTHER_OPS, "send_receive", "barrier"),
    ),
    Suite(
        "async", "One host, 2 ranks, asynchronous", ONE_HOST, ALL_PEERS, BASE_SIZES, ops=("all_reduce_async",)
    ),
    Suite(
        "i64",
        "One host, 2 ranks, integers",
        ONE_HOST,
        ALL_PEERS,
        BASE_SIZES,
        DOUBLE_SPEED_TARGETS,
        dtypes=("i64",),
    ),
    Suite(
        "narrow-floats",
        "One host, 2 ranks, bf16 and f16",
        ONE_HOST,
        (GLOO,),
        BASE_SIZES,
        (Target(F32_BASELINE, 0.7),),
        dtypes=("f32", "bf16", "f16"),
    ),
    Suite(
        "fused",
        "One host, 2 ranks, 1,000 tensors of 4 KiB",
        ONE_HOST,
        ALL_PEERS,
        (1000 * 4 * KIB,),
        (Target(BEST_PEER, 5),),
        ops=("all_reduce_many",),
    ),
    *(
        Suite(
            interface.value.lower(),
            f"One host, 2 ranks, from {interface.value}",
            ONE_HOST,
            ALL_PEERS,
            BASE_SIZES,
            interface=interface,
        )
        for interface in (Interface.NUMPY, Interface.PYTORCH, Interface.CANDLE)
    ),
    Suite(
        "two-hosts",
        "Two hosts, unlimited link",
        TWO_HOSTS,
        NETWORK_PEERS,
        EXTENDED_SIZES,
        (
            Target(OPEN_MPI, 1, sizes=(8, 8)),
            Target(GLOO, 50, sizes=(8, 8 * KIB)),
            Target(GLOO, 4, sizes=(256 * KIB, 256 * KIB)),
            Target(GLOO, 0.45, sizes=(64 * MIB, 64 * MIB)),
        ),
        is_default=True,
    ),
    Suite(
        "two-hosts-mtu9000",
        "Two hosts, unlimited link, MTU 9000",
        Layout((1, 1), mtu=9000),
        NETWORK_PEERS,
        BASE_SIZES,
        (Target(GLOO, 0.75, sizes=(64 * MIB, 64 * MIB)),),
    ),
    *(
        Suite(name, title, layout, NETWORK_PEERS, (64 * MIB,), (Target(GLOO, ratio),))
        for name, title, layout, ratio in (
            ("two-hosts-1gbit", "Two hosts, 1 Gbit/s link", Layout((1, 1), rate="1gbit"), 0.95),
            ("two-hosts-2.5gbit", "Two hosts, 2.5 Gbit/s link", Layout((1, 1), rate="2500mbit"), 0.95),
            ("2x2-1gbit", "Two hosts of 2 ranks, 1 Gbit/s link", Layout((2, 2), rate="1gbit"), 1.4),
            ("2x2-2.5gbit", "Two hosts of 2 ranks, 2.5 Gbit/s link", Layout((2, 2), rate="2500mbit"), 1.4),
        )
    ),
    Suite(
        "tcp",
        "Two hosts, unlimited link, TLS on TCP",
        TWO_HOSTS,
        (GLOO,),
        BASE_SIZES,
        (Target(GLOO, 1, sizes=(8, 4 * MIB)), Target(GLOO, 0.8, sizes=(64 * MIB, 64 * MIB))),
        link="tcp",
    ),
    Suite(
        "tcp-plain",
        "Two hosts, unlimited link, plain TCP",
        TWO_HOSTS,
        (OPEN_MPI,),
        BASE_SIZES,
        (Target(OPEN_MPI, 1.3, Aggregation.MEAN), Target(OPEN_MPI, 0.9)),
        link="tcp-plain",
    ),
    *(
        Suite(
            f"compressed-{compression}",
            f"Two hosts, 1 Gbit/s link, Ringleader alone compressed to {compression}",
            Layout((1, 1), rate="1gbit"),
            (GLOO,),
            (64 * MIB,),
            (Target(GLOO, ratio),),
            compress=compression,
        )
        for compression, ratio in (("bf16", 1.8), ("int8", 3.3))
    ),
)

"""Starts a coordinator process on loopback, and worker processes that connect to it."""

import re

from http_client import fetch_url
from prerequisites import find_free_port
from processes import wait_until

INJECTION_NAME = "<img src=x onerror=alert(1)>\"'&amp;\\\n\x1b[31m</script>"


def parse_assignments(output):
    """Returns the (rank, world size) of each epoch logged in the `output` of `ringleader worker`."""
    return [
        (int(rank), int(world_size)) for rank, world_size in re.findall(r"rank=(\d+) world=(\d+)", output)
    ]


class Coordinator:
    def __init__(self, process_factory):
        self.process_factory, self.address, self.http_address = (
            process_factory,
            f"127.0.0.1:{find_free_port()}",
            f"127.0.0.1:{find_free_port()}",
        )
        self.url = f"http://{self.http_address}"
        self.process = process_factory(
            "ringleader", "coordinator", "--listen", self.address, "--http", self.http_address
        )
        wait_until(lambda: fetch_url(f"{self.url}/healthz"), "the coordinator")

    def start_worker(self, job, world_size, pause="50ms"):
        """Starts a worker that is forced to use QUIC, as it would between hosts."""
        settings = [f"--coordinator={self.address}", f"--job={job}", f"--world-size={world_size}"]
        return self.process_factory(
            "ringleader", "worker", "--link=quic", "--size=64K", f"--pause={pause}", *settings
        )

    def start_job(self, name, rank_count, world_size):
        """Starts `rank_count` workers, and returns them once all have joined the same epoch."""
        workers = [self.start_worker(name, world_size) for _ in range(rank_count)]
        wait_until(
            lambda: all(
                rank_count in dict(parse_assignments(worker.read_output())).values() for worker in workers
            ),
            "the job to start",
        )
        return workers

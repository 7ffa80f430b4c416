"""Tests the status page in Chromium, with a live coordinator and with synthetic reports of large jobs."""

import itertools
import json
import math
import os
import re
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from threading import Thread

import pytest
from browser import launch_chromium
from coordinator import INJECTION_NAME, Coordinator
from http_client import fetch_url
from prerequisites import ROOT
from processes import wait_until


@pytest.fixture(scope="module")
def browser():
    with launch_chromium() as browser:
        yield browser


@pytest.fixture
def report_loader(browser, tmp_path, request):
    """Yields a function that opens the page on the given jobs. Saves screenshots in $SCREENSHOTS, if set."""
    (tmp_path / "index.html").symlink_to(ROOT / "coordinator/src/page.html")
    (tmp_path / "api").mkdir()
    with ThreadingHTTPServer(
        ("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=tmp_path)
    ) as server:
        Thread(target=server.serve_forever, args=[0.05]).start()

        def load_report(*jobs):
            (tmp_path / "api/status").write_text(json.dumps({"jobs": jobs}))
            browser.open_url(f"http://127.0.0.1:{server.server_port}/")
            wait_until(lambda: browser.evaluate_all("#diagnosis span"), "the page")
            if directory := os.environ.get("SCREENSHOTS"):
                browser.save_screenshot(Path(directory) / f"{request.node.name}.png")

        yield load_report
        console_errors = browser.drain_console_log()
        server.shutdown()
    assert console_errors == []


def make_healthy_job(world_size, ranks_per_host):
    call = {"group": "world", "call": "all_reduce #1841 (1024 x f32, sum)", "duration": 0.002, "age": 0.1}
    link = {"kind": "quic", "health": "healthy", "round_trip": 2e-4, "loss": 0, "bytes_per_second": 4e8}
    ranks = [
        {
            "rank": rank,
            "host": f"gpu-node-{rank // ranks_per_host:03}",
            "island": rank // ranks_per_host,
            "pid": 4000 + rank,
            "health": "healthy",
            "heartbeat_age": 0.1,
            "backends": ["native"],
            "fallbacks": [],
            "link_kinds": ["shm", "quic"],
            "bytes": 0,
            "time_in_calls": 0.3,
            "waiting": None,
            "recent": [dict(call)],
            "links": [link | {"peer": (rank + ranks_per_host) % world_size}]
            if world_size > ranks_per_host
            else [],
        }
        for rank in range(world_size)
    ]
    return {
        "name": "train",
        "epoch": 1,
        "ended": False,
        "joiners": 0,
        "diagnosis": {"finding": "healthy", "culprits": [], "sentence": "nothing is wrong"},
        "ring": list(range(world_size)),
        "ranks": ranks,
        "casualties": [],
        "events": [{"age": 200.0, "text": "epoch 1 began"}],
    }


def test_live_job_with_injection_name_is_rendered_until_coordinator_exits(browser, process_factory):
    coordinator = Coordinator(process_factory)
    browser.open_url(coordinator.url)
    wait_until(lambda: browser.evaluate_all("#notice") == ["No job is running."], "the empty page")

    workers = coordinator.start_job(INJECTION_NAME, 4, "2:4")
    wait_until(lambda: len(browser.evaluate_all("#ring .link.good")) == 4, "four healthy links")
    wait_until(lambda: re.fullmatch(r"[\d.]+ [kM]B/s", browser.evaluate_all("#rate")[0]), "throughput")
    wait_until(lambda: browser.evaluate_all("#chart .line"), "the chart")
    (job,) = json.loads(fetch_url(f"{coordinator.url}/api/status"))["jobs"]
    assert browser.evaluate_all("#jobs a") == [job["name"]]
    assert job["name"].startswith("<img src=x") and browser.evaluate_all("img") == []
    assert sorted(map(int, browser.evaluate_all("#ranks td:nth-child(4)"))) == sorted(
        worker.pid for worker in workers
    )

    workers[0].kill()
    wait_until(lambda: browser.evaluate_all("#ring .headline") == ["3 ranks"], "the smaller ring")
    pid = workers[0].pid
    assert any(f"pid {pid}" in event for event in browser.evaluate_all("#events td"))
    assert browser.evaluate_all("#ranks tr:last-child td")[1:4:2] == ["died earlier", str(pid)]
    assert browser.drain_console_log() == []

    coordinator.process.kill()
    wait_until(lambda: "does not answer" in browser.evaluate_all("#notice")[0], "the warning")


@pytest.mark.parametrize(("world_size", "ranks_per_host"), [(4, 4), (4, 1), (32, 8), (256, 8), (256, 1)])
def test_culprit_is_highlighted_and_labels_do_not_overlap(browser, report_loader, world_size, ranks_per_host):
    job, culprit = make_healthy_job(world_size, ranks_per_host), world_size // 2 + 1
    job["diagnosis"] = {"finding": "stalled", "culprits": [culprit], "sentence": "the others wait for it"}
    report_loader(job)
    assert len(browser.evaluate_all("#ring .rank")) == len(browser.evaluate_all("#ranks tr")) == world_size
    assert len(browser.evaluate_all("#ring .host")) == world_size // ranks_per_host
    assert browser.evaluate_all("#ring .rank.bad text") == [str(culprit)]
    assert browser.evaluate_all("#ring .name.bad title") == [job["ranks"][culprit]["host"]]
    assert browser.evaluate_all("#ranks tr:first-child td")[:2] == [str(culprit), "awaited"]

    anchors = browser.evaluate_all("#ring .name", "[node.getScreenCTM().e, node.getScreenCTM().f]")
    assert all(math.dist(a, b) >= 12 for a, b in itertools.combinations(anchors, 2))
    (ring,) = browser.evaluate_all("#ring", "node.getBoundingClientRect().toJSON()")
    for box in browser.evaluate_all("#ring text", "node.getBoundingClientRect().toJSON()"):
        assert ring["left"] <= box["left"] and box["right"] <= ring["right"]
        assert ring["top"] <= box["top"] and box["bottom"] <= ring["bottom"]


def test_unhealthy_ring_and_non_ring_links_are_highlighted(browser, report_loader):
    job = make_healthy_job(16, 4)
    job["ranks"][5]["links"][0] |= {"health": "lossy", "loss": 0.07}
    job["ranks"][2]["links"][0] |= {"health": "slow", "peer": 10}
    report_loader(job)
    chord_title, ring_title = browser.evaluate_all("#ring .link.warn title")
    assert "to rank 10" in chord_title and "(slow)" in chord_title
    assert "to rank 9" in ring_title and "7% lost" in ring_title
    assert len(browser.evaluate_all("#ring .link.good")) == 3


def test_report_strings_are_not_interpreted_as_html(browser, report_loader):
    job = make_healthy_job(2, 1)
    job["name"] = job["diagnosis"]["sentence"] = job["events"][0]["text"] = INJECTION_NAME
    job["ranks"][0] |= {"host": INJECTION_NAME, "backends": [INJECTION_NAME], "fallbacks": [INJECTION_NAME]}
    job["ranks"][0]["recent"][0] |= {"group": INJECTION_NAME, "call": INJECTION_NAME}
    report_loader(job)
    for selector in ("#jobs a", "#diagnosis span", "#events td", "#ranks td", "#ring .name title"):
        assert INJECTION_NAME in browser.evaluate_all(selector)
    assert browser.evaluate_all("img") == []


def test_empty_jobs_and_jobs_with_duplicate_names_are_selectable(browser, report_loader):
    pending_job = make_healthy_job(0, 1) | {"name": INJECTION_NAME, "epoch": 0, "joiners": 2}
    report_loader(make_healthy_job(4, 2), pending_job, make_healthy_job(3, 1) | {"ended": True})
    for index, headline in [(2, "0 ranks"), (3, "3 ranks"), (1, "4 ranks")]:
        browser.evaluate_all(f"#jobs a:nth-child({index})", "node.click()")
        wait_until(lambda headline=headline: browser.evaluate_all("#ring .headline") == [headline], headline)

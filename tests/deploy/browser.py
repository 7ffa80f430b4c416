"""Headless Chromium, driven through chromedriver's WebDriver protocol."""

import base64
import json
from contextlib import contextmanager

from http_client import fetch_url
from prerequisites import find_free_port, require_programs
from processes import Process, wait_until

CHROMIUM_FLAGS = [
    "--headless",
    "--no-sandbox",  # Chromium's sandbox cannot start as root.
    "--hide-scrollbars",
    "--window-size=1280,1290",
    "--disable-background-networking",
    "--no-proxy-server",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]


class Browser:
    def __init__(self, session_url):
        self.session_url = session_url

    def send_command(self, path, body=None):
        return json.loads(fetch_url(f"{self.session_url}/{path}", body))["value"]

    def open_url(self, url):
        self.send_command("url", {"url": "about:blank"})
        self.drain_console_log()
        self.send_command("url", {"url": url})

    def evaluate_all(self, selector, expression="node.textContent"):
        """Returns the value of the JavaScript `expression` for each `node` that matches `selector`."""
        script = f"return [...document.querySelectorAll(arguments[0])].map(node => {expression})"
        return self.send_command("execute/sync", {"script": script, "args": [selector]})

    def drain_console_log(self):
        """Returns the console messages since the last call: exceptions, load failures and CSP violations."""
        return [entry["message"] for entry in self.send_command("se/log", {"type": "browser"})]

    def save_screenshot(self, path):
        path.write_bytes(base64.b64decode(self.send_command("screenshot")))


@contextmanager
def launch_chromium():
    require_programs("chromium", "chromedriver")
    port = find_free_port()
    driver_url = f"http://127.0.0.1:{port}"
    with Process("chromedriver", f"--port={port}"):
        wait_until(lambda: fetch_url(f"{driver_url}/status"), "chromedriver")
        capabilities = {
            "goog:chromeOptions": {"args": CHROMIUM_FLAGS},
            "goog:loggingPrefs": {"browser": "WARNING"},
        }
        response = json.loads(
            fetch_url(f"{driver_url}/session", {"capabilities": {"alwaysMatch": capabilities}})
        )
        session_url = f"{driver_url}/session/{response['value']['sessionId']}"
        try:
            yield Browser(session_url)
        finally:
            fetch_url(session_url, method="DELETE")

"""An HTTP client for loopback servers, including Prometheus's query API."""

import json
from urllib.parse import urlencode
from urllib.request import ProxyHandler, Request, build_opener

from processes import TIMEOUT_SECONDS


def fetch_url(url, body=None, method=None):
    request = Request(url, None if body is None else json.dumps(body).encode(), method=method)
    with build_opener(ProxyHandler({})).open(request, timeout=TIMEOUT_SECONDS) as response:
        return response.read().decode()


def query_prometheus(prometheus, expression):
    """Evaluates the PromQL `expression` as an instant query, and returns each series' (labels, value)."""
    response = json.loads(fetch_url(f"{prometheus}/api/v1/query?{urlencode({'query': expression})}"))
    return [(series["metric"], float(series["value"][1])) for series in response["data"]["result"]]

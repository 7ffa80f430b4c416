"""Tests the alert rules and the dashboard against real promtool and Prometheus binaries."""

import json
import math
import re
import subprocess

import yaml
from coordinator import INJECTION_NAME, Coordinator
from http_client import fetch_url, query_prometheus
from prerequisites import ROOT, find_free_port, require_programs
from processes import TIMEOUT_SECONDS, run_command, wait_until

ALERT_RULES_PATH = ROOT / "deploy/alerts.yml"


def test_alerts_fire_for_culprits_only():
    require_programs("promtool")
    cases = ROOT / "tests/deploy/alerts.yml"
    assert "SUCCESS" in run_command("promtool", "test", "rules", cases)
    assert set(re.findall(r"alert: (\w+)", ALERT_RULES_PATH.read_text())) == set(
        re.findall(r"alertname: (\w+)", cases.read_text())
    )


def test_live_metrics_pass_promtool_lint(process_factory):
    require_programs("promtool")
    coordinator = Coordinator(process_factory)
    coordinator.start_job(INJECTION_NAME, 2, "2")
    url = f"{coordinator.url}/metrics"
    wait_until(lambda: "ringleader_link_" in fetch_url(url), "link metrics")
    command = ["promtool", "check", "metrics"]
    result = subprocess.run(
        command, input=fetch_url(url), text=True, capture_output=True, timeout=TIMEOUT_SECONDS
    )
    assert (result.returncode, result.stdout + result.stderr) == (0, "")


def start_prometheus(process_factory, coordinator, directory):
    """Starts Prometheus with deploy/prometheus.yml, overriding its target and intervals. Returns its URL."""
    settings = yaml.safe_load((ROOT / "deploy/prometheus.yml").read_text())
    settings["global"] = {"scrape_interval": "500ms", "evaluation_interval": "500ms"}
    settings["rule_files"] = [str(ROOT / "deploy" / name) for name in settings["rule_files"]]
    settings["scrape_configs"][0]["static_configs"] = [{"targets": [coordinator.http_address]}]
    (directory / "prometheus.yml").write_text(yaml.dump(settings))
    address = f"127.0.0.1:{find_free_port()}"
    file_flags = [f"--config.file={directory}/prometheus.yml", f"--storage.tsdb.path={directory}/data"]
    process_factory("prometheus", *file_flags, f"--web.listen-address={address}")
    return f"http://{address}"


def test_dashboard_queries_return_data_and_killed_ranks_fire_alerts(process_factory, tmp_path):
    require_programs("prometheus")
    coordinator = Coordinator(process_factory)
    prometheus = start_prometheus(process_factory, coordinator, tmp_path)
    elastic, fixed = coordinator.start_job("elastic", 4, "2:4"), coordinator.start_job("fixed", 2, "2")

    def get_firing_alerts():
        return {
            labels["alertname"] for labels, _ in query_prometheus(prometheus, 'ALERTS{alertstate="firing"}')
        }

    wait_until(lambda: len(query_prometheus(prometheus, "ringleader_rank_up == 1")) == 6, "a scrape")
    assert get_firing_alerts() == set()
    elastic[0].kill()
    fixed[0].kill()
    wait_until(lambda: get_firing_alerts() == {"RingleaderRankLost", "RingleaderJobFailed"}, "the alerts")

    dashboard = json.loads((ROOT / "deploy/grafana/dashboards/ringleader.json").read_text())
    expressions = [target["expr"] for panel in dashboard["panels"] for target in panel["targets"]]
    assert len(expressions) >= len(dashboard["panels"]) > 0
    for expression in expressions:
        expanded_query = expression.replace("$job_name", "elastic").replace("$__rate_interval", "10s")
        wait_until(
            lambda expression=expanded_query: any(
                math.isfinite(value) for _, value in query_prometheus(prometheus, expression)
            ),
            expanded_query,
        )

    (job_variable,) = [
        variable for variable in dashboard["templating"]["list"] if variable["type"] == "query"
    ]
    metric, label = re.fullmatch(r"label_values\((\w+), (\w+)\)", job_variable["query"]).groups()
    assert [labels[label] for labels, _ in query_prometheus(prometheus, metric)] == ["elastic"]


def test_alert_rules_reference_only_exported_metrics(process_factory):
    coordinator = Coordinator(process_factory)
    coordinator.start_worker("stalled", "2")
    coordinator.start_worker("stalled", "2", pause="60s")
    url = f"{coordinator.url}/metrics"
    wait_until(lambda: 'finding="stalled"' in fetch_url(url), "the stall")
    exported = set(re.findall(r"^ringleader_\w+", fetch_url(url), re.MULTILINE))
    assert set(re.findall(r"ringleader_\w+", ALERT_RULES_PATH.read_text())) <= exported

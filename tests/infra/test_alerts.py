"""The alert rules, run by promtool on series from the jobs that the manifests give."""

import re
import shutil
import subprocess

import pytest
import yaml

import infra
from tests.conftest import skipped_without_server
from tests.paths import ROOT

MONITORING = ROOT / "infra/monitoring"
MINUTES = 40

# For each alert: the command that exports the metric, the metric, and its values a minute when well and when not.
CASES = [
    ("RunfoldDown", "worker", "up", "1x40", "0x40"),
    ("RunfoldDown", "relay", "up", "1x38 0 0", "0x40"),
    ("RunfoldNoWorker", "worker", "runfold_partitions", "6x40", "0x40"),
    ("RunfoldNoWorker", "worker", "runfold_partitions", "6x36 0x3", "6x9 stale"),
    ("RunfoldNoProgress", "worker", "runfold_healthy", "1x38 0 0", "0x40"),
    ("RunfoldNoProgress", "relay", "runfold_healthy", "1x40", "0x40"),
    ("RunfoldLagging", "worker", "runfold_lag_records", "100000x40", "100001x40"),
    ("RunfoldArchiveLagging", "worker", "runfold_archive_lag_seconds", "3600x40", "3601x40"),
    ("RunfoldClientsRebuilt", "worker", "runfold_client_rebuilds_total", "5x20 6x19", "0x30 1 2 3x7"),
    ("RunfoldOutboxGrowing", "worker", "runfold_outbox_batches", "1000x40", "1001x40"),
    ("RunfoldQuarantining", "worker", "runfold_quarantined_records_total", "7x40", "0x35 1x4"),
    ("RunfoldOperationsInDoubt", "worker", "runfold_operations_in_doubt", "0x30 1x9", "1x40"),
    ("RunfoldOperationsDuplicated", "worker", "runfold_operations_duplicated", "0x40", "0x39 1"),
    ("RunfoldHandlersGivenUp", "worker", "runfold_handlers_given_up", "0x40", "0x39 1"),
    ("RunfoldNotificationsUnsent", "worker", "runfold_notifications_oldest_unsent_seconds", "600x40", "601x40"),
    ("RunfoldSpoolFilling", "relay", "runfold_spool_bytes", "500x40", "501x40"),
    ("RunfoldEventsLost", "relay", "runfold_spool_lost_events_total", "7x40", "0x35 1x4"),
    ("RunfoldEventsRefused", "relay", "runfold_spool_refused_events", "0x40", "1x40"),
]


def load(path):
    return list(yaml.safe_load_all(path.read_text()))


@pytest.fixture(scope="module")
def promtool():
    with skipped_without_server():
        if not (program := shutil.which("promtool")):
            raise infra.ServerUnavailable("promtool is not on PATH. Debian's package prometheus has it.")

    def run(*arguments):
        done = subprocess.run([program, *arguments], capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr

    return run


def kubernetes_jobs():
    """The command and the job of each container port that a job keeps."""
    [configuration] = load(MONITORING / "prometheus-kubernetes.yaml")
    objects = [each for path in ROOT.glob("infra/kubernetes/*.yaml") for each in load(path)]
    for pod in (each["spec"]["template"] for each in objects if "template" in each.get("spec", {})):
        for container in pod["spec"]["containers"] + pod["spec"].get("initContainers", []):
            for port in container.get("ports", []):
                found = {f"label_{name}": value for name, value in pod["metadata"]["labels"].items()}
                found |= {"container_name": container["name"], "container_port_name": port["name"]}
                address = next(each["value"] for each in container["env"] if each["name"] == "RUNFOLD_METRICS_ADDRESS")
                assert address == f"0.0.0.0:{port['containerPort']}"
                for job in configuration["scrape_configs"]:
                    [keep] = [each for each in job["relabel_configs"] if each.get("action") == "keep"]
                    names = (each.removeprefix("__meta_kubernetes_pod_") for each in keep["source_labels"])
                    if re.fullmatch(keep["regex"], ";".join(found.get(name, "") for name in names)):
                        yield container["args"][0], job["job_name"]


def compose_jobs():
    services = load(ROOT / "infra/compose.yaml")[0]["services"]
    for job in load(MONITORING / "prometheus-compose.yaml")[0]["scrape_configs"]:
        for target in (each for group in job["static_configs"] for each in group["targets"]):
            host, port = target.split(":")
            assert services[host]["environment"]["RUNFOLD_METRICS_ADDRESS"] == f"0.0.0.0:{port}"
            yield services[host]["command"][0], job["job_name"]


def test_the_rules_and_the_configurations_are_valid(promtool, tmp_path):
    promtool("check", "rules", "--lint-fatal", MONITORING / "alerts.yaml")
    [kubernetes] = load(MONITORING / "prometheus-kubernetes.yaml")
    for job in kubernetes["scrape_configs"]:  # Debian builds Prometheus without Kubernetes' discovery.
        assert job.pop("kubernetes_sd_configs") == [{"role": "pod"}]
    (tmp_path / "kubernetes.yaml").write_text(yaml.safe_dump(kubernetes))
    shutil.copy(MONITORING / "alerts.yaml", tmp_path)
    promtool("check", "config", MONITORING / "prometheus-compose.yaml", tmp_path / "kubernetes.yaml")


def test_each_process_is_scraped_once_and_each_alert_has_a_case():
    assert sorted(command for command, _ in kubernetes_jobs()) == ["relay", "worker"]
    assert [command for command, _ in compose_jobs()] == ["worker"]
    rules = [rule for group in load(MONITORING / "alerts.yaml")[0]["groups"] for rule in group["rules"]]
    assert {rule["alert"] for rule in rules} == {case[0] for case in CASES}


def test_each_alert_fires_and_stays_quiet_under_the_manifests_job_names(promtool, tmp_path):
    def check(alert, job, metric, values, fires):
        labels = f'{{job="{job}", instance="pod-0"}}'
        series = {metric: values, "runfold_spool_max_bytes": "1000x40"}
        firing = f'count(ALERTS{{alertname="{alert}", alertstate="firing"}})'
        expected = [{"labels": "{}", "value": 1}] if fires else []
        return {
            "name": f"{alert} on {job} with {values}",
            "interval": "1m",
            "input_series": [{"series": name + labels, "values": each} for name, each in series.items()],
            "promql_expr_test": [{"expr": firing, "eval_time": f"{MINUTES}m", "exp_samples": expected}],
        }

    tests = [check("RunfoldDown", "another-service", "up", "0x40", False)]
    for command, job in sorted({*kubernetes_jobs(), *compose_jobs()}):
        for alert, exporter, metric, well, unwell in CASES:
            if exporter == command:
                tests += [check(alert, job, metric, well, False), check(alert, job, metric, unwell, True)]
    plan = {"rule_files": [str(MONITORING / "alerts.yaml")], "evaluation_interval": "1m", "tests": tests}
    (tmp_path / "tests.yaml").write_text(yaml.safe_dump(plan))

    assert len(tests) > 2 * len(CASES)
    promtool("test", "rules", tmp_path / "tests.yaml")

"""The deployment samples are well formed. No container engine runs them here."""

import json
import os
import shutil
import subprocess

import pytest
import yaml
from cluster import ROOT

from lazaretto.local import programs
from lazaretto.settings import resolve


def compose(**environment):
    program = shutil.which("docker-compose") or programs.from_conda_forge(
        "docker-compose", "docker-compose", print
    )
    command = [program, "--env-file", os.devnull, "config", "--format", "json"]
    return subprocess.run(
        command, cwd=ROOT, env=os.environ | environment, capture_output=True, text=True
    )


def test_the_compose_file_is_valid_and_keeps_to_loopback():
    assert "FLOWER_PASSWORD" in compose(STORE_SECRET="s").stderr
    done = compose(FLOWER_PASSWORD="p", STORE_SECRET="s")
    assert done.returncode == 0, done.stderr
    services = json.loads(done.stdout)["services"]
    for name in services.keys() - {"bucket"}:
        assert (services[name]["restart"], "healthcheck" in services[name]) == (
            "unless-stopped",
            True,
        )
    assert {port["host_ip"] for each in services.values() for port in each.get("ports", [])} == {
        "127.0.0.1"
    }
    assert services["worker"]["deploy"]["replicas"] == 2
    assert (ROOT / services["worker"]["build"]["dockerfile"]).is_file()


def test_the_other_samples_parse():
    kinds = [each["kind"] for each in yaml.safe_load_all((ROOT / "ops/kubernetes.yml").read_text())]
    assert kinds.count("Deployment") == 2
    [group] = yaml.safe_load((ROOT / "ops/alerts.yml").read_text())["groups"]
    assert all(rule["annotations"]["description"] for rule in group["rules"])
    assert all(
        panel["targets"] for panel in json.loads((ROOT / "ops/grafana.json").read_text())["panels"]
    )


def test_the_kubernetes_sample_guards_memory_and_has_an_init_process():
    settings, _, *deployments = yaml.safe_load_all((ROOT / "ops/kubernetes.yml").read_text())
    share = settings["data"]["LAZARETTO_MEMORY_GUARD"]
    assert resolve({"memory_guard": share}, {}).memory_guard == 0.9
    for deployment in deployments:
        [container] = deployment["spec"]["template"]["spec"]["containers"]
        assert container["command"][0] == "tini"


@pytest.mark.skipif(not (shutil.which("promtool") or os.environ.get("CI")), reason="no promtool")
def test_prometheus_alerts_on_a_first_burst_of_crashes_and_not_on_old_ones(tmp_path):
    def case(values, fires_at, is_quiet_at):
        labels = {"task": "t", "cause": "signal"}
        alert = {
            "exp_labels": labels | {"severity": "warning"},
            "exp_annotations": {"description": "Processes keep dying in t (signal)."},
        }
        checks = [(minute, [alert]) for minute in fires_at] + [(m, []) for m in is_quiet_at]
        return {
            "interval": "1m",
            "input_series": [
                {"series": 'lazaretto_failures_total{task="t",cause="signal"}', "values": values}
            ],
            "alert_rule_test": [
                {"eval_time": f"{minute}m", "alertname": "LazarettoCrashes", "exp_alerts": alerts}
                for minute, alerts in checks
            ],
        }

    cases = [
        case("_x60 9x60", fires_at=[62], is_quiet_at=[50, 100]),
        case("_x60 3x5 6x60", fires_at=[68], is_quiet_at=[62, 110]),
        case("1x60 9x60", fires_at=[65], is_quiet_at=[50, 100]),
        case("9x60 _x60 9x60", fires_at=[], is_quiet_at=[125]),  # the exporter was away
    ]
    plan = {"rule_files": [str(ROOT / "ops/alerts.yml")], "tests": cases}
    (tmp_path / "test.yml").write_text(json.dumps(plan))
    command = ["promtool", "test", "rules", tmp_path / "test.yml"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr

"""The deployment samples are well formed. No container engine runs them here."""

import json
import os
import shutil
import subprocess

import yaml
from cluster import ROOT

from lazaretto.local import programs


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

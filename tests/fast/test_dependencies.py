"""A plain install has all that a worker, the command line and Flower import."""

import json
import subprocess
import sys
import tomllib
from importlib import metadata
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

PROGRAM = """
import json, sys
for name in json.loads(sys.argv[1]):
    sys.modules.setdefault(name, None)
import celery.apps.worker, celery.backends.redis, kombu.transport.redis
import lazaretto
assert not {"flower", "lazaretto.cli", "boto3"} & sys.modules.keys()
import lazaretto.cli.main, lazaretto.storage.backends.s3, lazaretto.testing, lazaretto.web.plugin
"""


def closure(lines, extras=()):
    for needed in map(Requirement, lines):
        if not needed.marker or any(needed.marker.evaluate({"extra": e}) for e in ("", *extras)):
            yield canonicalize_name(needed.name)
            yield from closure(metadata.requires(needed.name) or [], needed.extras)


def test_nothing_is_imported_that_only_development_installs():
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    installed = {"lazaretto", *closure(project["dependencies"])}
    others = [
        module
        for module, owners in metadata.packages_distributions().items()
        if not installed & {*map(canonicalize_name, owners)}
    ]
    assert "pytest" in others
    subprocess.run([sys.executable, "-c", PROGRAM, json.dumps(others)], check=True)

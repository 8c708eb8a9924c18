"""Runs the tests in querysets/ on each database."""

import os
import subprocess
import sys
from pathlib import Path
from urllib.parse import urlsplit

import pytest
from cases import long


@pytest.mark.parametrize("database", ["sqlite", long("postgresql")])
def test_querysets(request, database):
    port = urlsplit(request.getfixturevalue("postgres").url).port if database != "sqlite" else ""
    command = [sys.executable, "-m", "pytest", "-q", Path(__file__).parent / "querysets"]
    environment = os.environ | {"QUERYSET_DATABASE": str(port)}
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr

"""Django's settings are for a whole process, so django_bank.py gets one for each database."""

import os
import subprocess
import sys

from cluster import HERE


def test_with_models(bank):
    command = [sys.executable, "-m", "pytest", "-q", "--tb=short", HERE / "django_bank.py"]
    environment = os.environ | {"BANK_URL": bank.url}
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr

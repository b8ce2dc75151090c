import json
import subprocess

import pytest

from tests.support import COMMAND


@pytest.fixture
def real(tmp_path):
    """Runs a command in an empty folder, and gives its JSON."""

    def run(*words):
        done = subprocess.run([COMMAND, *words, "--json"], cwd=tmp_path, stdout=subprocess.PIPE)
        return json.loads(done.stdout)

    return run

import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest


@pytest.mark.slow
def test_repeated_sigterm_removes_ray_directory():
    script = (
        "import os, time; from scoehr.cli.app import _configure_process; "
        "from scoehr.cluster.runtime import connect_to_ray; _configure_process(); connect_to_ray(None); "
        "print(os.environ['RAY_TMPDIR'], flush=True); time.sleep(60)"
    )
    with subprocess.Popen([sys.executable, "-c", script], stdout=subprocess.PIPE, start_new_session=True) as process:
        ray_home = Path(process.stdout.readline().decode().strip())
        assert (ray_home / "ray").is_dir()
        process.terminate()
        time.sleep(0.2)
        os.killpg(process.pid, signal.SIGTERM)
    assert not ray_home.exists()

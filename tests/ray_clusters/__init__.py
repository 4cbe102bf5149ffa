"""Real Ray clusters on loopback, for the slow tests."""

import socket
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path

DIRECTORY = Path(__file__).parent
REPOSITORY_ROOT = DIRECTORY.parents[1]
RAY_COMMAND = Path(sys.executable).with_name("ray")


def find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def wait_until(condition, timeout_seconds):
    deadline = time.monotonic() + timeout_seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, f"the condition did not hold within {timeout_seconds} seconds"
        time.sleep(0.5)
    return result


@dataclass
class ClusterClient:
    address: str
    dashboard_url: str
    environment: dict

    def submit_job(self, script, *arguments, exit_code=0):
        """Run a script in `jobs/` with `ray job submit`, as the manual does, and return its output."""
        submit = (RAY_COMMAND, "job", "submit", "--address", self.dashboard_url)
        command = (*submit, "--runtime-env", "jobs/runtime_env.yaml", "--", sys.executable, script, *arguments)
        return self._run_command(command, self.environment, exit_code)

    def run_python(self, *arguments, exit_code=0):
        """Run Python as a driver of the cluster, and return its output."""
        environment = self.environment | {"RAY_ADDRESS": self.address}
        return self._run_command((sys.executable, *arguments), environment, exit_code)

    def _run_command(self, command, environment, exit_code):
        result = subprocess.run(
            list(map(str, command)),
            env=environment,
            cwd=REPOSITORY_ROOT,
            timeout=1200,
            text=True,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
        )
        assert result.returncode == exit_code, result.stdout
        return result.stdout

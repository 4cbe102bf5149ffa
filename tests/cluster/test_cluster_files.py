"""cluster.yaml and the jobs' runtime environment, checked with no network and no Ray running."""

import shutil
import socket
import zipfile
from pathlib import Path

import pytest
import yaml
from ray._private.runtime_env.packaging import create_package
from ray.autoscaler._private.util import prepare_config, validate_config

ROOT = Path(__file__).parents[2]


@pytest.fixture(autouse=True)
def forbid_network(monkeypatch):
    for owner, name in ((socket.socket, "connect"), (socket, "getaddrinfo")):
        monkeypatch.setattr(owner, name, lambda *arguments: pytest.fail("a request was about to be made"))


def test_cluster_file_is_private_with_ray_defaults_applied():
    config = prepare_config(yaml.safe_load((ROOT / "cluster.yaml").read_text()))
    validate_config(config)
    assert config["provider"]["use_internal_ips"]
    assert not config["provider"]["cache_stopped_nodes"]
    for node_type in config["available_node_types"].values():
        node = node_type["node_config"]
        assert {"IamInstanceProfile", "SecurityGroupIds", "SubnetIds"} <= set(node)
        assert [disk["Ebs"]["Encrypted"] for disk in node["BlockDeviceMappings"]] == [True]
    for role in ("head", "worker"):
        assert "RAY_AUTH_MODE=token RAY_USAGE_STATS_ENABLED=0" in config[f"{role}_start_ray_commands"][-1]
    assert "--dashboard-host=127.0.0.1" in config["head_start_ray_commands"][-1]
    assert set(config["file_mounts"].values()) == {"~/.ray/auth_token", "pyproject.toml", "constraints.txt"}


def test_job_uploads_all_code_and_no_stray_files(tmp_path):
    environment = yaml.safe_load((ROOT / "jobs" / "runtime_env.yaml").read_text())
    for index, directory in enumerate([environment["working_dir"], *environment["py_modules"]]):
        copy = shutil.copytree(ROOT / directory, tmp_path / directory, ignore=shutil.ignore_patterns("__pycache__"))
        code_files = {path.relative_to(copy).as_posix() for path in copy.rglob("*") if path.is_file()}
        for stray_name in ("patients.csv", ".env", "schema.yaml", "out/report.html", "out/ward 3.xlsx"):
            (copy / stray_name).parent.mkdir(exist_ok=True)
            (copy / stray_name).write_text("confidential")
        create_package(str(copy), tmp_path / f"{index}.zip", include_gitignore=False, excludes=environment["excludes"])
        uploaded_files = {
            name for name in zipfile.ZipFile(tmp_path / f"{index}.zip").namelist() if not name.endswith("/")
        }
        assert uploaded_files == code_files - {"runtime_env.yaml", "py.typed"}

# An autoscaling GPU cluster on AWS, for `ray up cluster.yaml`. Replace every REPLACE_ME; docs/cluster.md says with what.
# It passes Ray's validator, but has not been launched on a cloud.
#
# Ray fills a missing key from defaults that are unsafe beside patient data, so remove none of these.
cluster_name: scoehr
max_workers: 8
upscaling_speed: 8
idle_timeout_minutes: 10

provider:
  type: aws
  region: us-east-1
  use_internal_ips: true # reach the cluster over a VPN, or from a machine in its VPC
  cache_stopped_nodes: false # a stopped node would keep its disk, with any rows on it

auth:
  ssh_user: ubuntu
  ssh_private_key: ~/.ssh/REPLACE_ME.pem

head_node_type: head
available_node_types:
  head:
    # It reads the table and holds the job's state, so it needs memory, and takes no training work.
    resources: {CPU: 0}
    node_config:
      InstanceType: r6i.2xlarge
      IamInstanceProfile: {Name: REPLACE_ME-head}
      <<: &private
        ImageId: ami-REPLACE_ME # Ubuntu 24.04 with NVIDIA driver 580 or later
        KeyName: REPLACE_ME
        SubnetIds: [subnet-REPLACE_ME] # private, and giving out no public addresses
        SecurityGroupIds: [sg-REPLACE_ME] # all ports within the group, and SSH from your own network
        MetadataOptions: {HttpTokens: required, HttpPutResponseHopLimit: 1}
        BlockDeviceMappings:
          - DeviceName: /dev/sda1
            Ebs: {VolumeSize: 200, VolumeType: gp3, Encrypted: true, DeleteOnTermination: true}
  gpu:
    min_workers: 0
    max_workers: 8
    resources: {CPU: 8, GPU: 1}
    node_config:
      InstanceType: g6.2xlarge
      IamInstanceProfile: {Name: REPLACE_ME-worker}
      <<: *private

# `ray up` uploads these three files, this config, and the SSH private key, with which the head sets up the workers.
# Each job brings the code.
file_mounts:
  ~/.ray/auth_token: ~/.ray/auth_token
  ~/scoehr/pyproject.toml: pyproject.toml
  ~/scoehr/constraints.txt: constraints.txt

initialization_commands: []
setup_commands:
  - chmod 700 ~ && chmod 600 ~/.ray/auth_token
  - >-
    test -x ~/venv/bin/pip || (sudo apt-get update && sudo apt-get install -y python3-venv && python3 -m venv ~/uv
    && ~/uv/bin/pip install --quiet uv && ~/uv/bin/uv venv --seed --python 3.14 ~/venv)
  - >-
    cd ~/scoehr && ~/venv/bin/python -c
    "import tomllib; print(*tomllib.load(open('pyproject.toml', 'rb'))['project']['dependencies'], sep='\n')"
    > requirements.txt && ~/venv/bin/pip install --quiet -c constraints.txt -r requirements.txt boto3
  - >-
    grep -q RAY_AUTH_MODE ~/.bashrc || echo
    'export PATH=~/venv/bin:$PATH RAY_AUTH_MODE=token RAY_USAGE_STATS_ENABLED=0 RAY_USAGE_STATS_REPORT_URL='
    >> ~/.bashrc
head_setup_commands: []
worker_setup_commands: []

head_start_ray_commands:
  - ray stop
  - >-
    umask 077; ulimit -n 65536; RAY_AUTH_MODE=token RAY_USAGE_STATS_ENABLED=0 RAY_USAGE_STATS_REPORT_URL=
    ray start --head --port=6379 --dashboard-host=127.0.0.1 --disable-usage-stats
    --autoscaling-config=~/ray_bootstrap_config.yaml
worker_start_ray_commands:
  - ray stop
  - >-
    umask 077; ulimit -n 65536; RAY_AUTH_MODE=token RAY_USAGE_STATS_ENABLED=0 RAY_USAGE_STATS_REPORT_URL=
    ray start --address=$RAY_HEAD_IP:6379 --disable-usage-stats

# For Ray's cluster launcher, on machines that you can reach by SSH. Fill in their addresses and
# your user name, then, from the top of a clone:
#   ray get-auth-token --generate
#   ray up cluster/launcher.yaml
# Each machine needs Python 3.11, and an NVIDIA driver if it has GPUs. Ray finds the cards itself.
cluster_name: raytok

provider:
  type: local
  head_ip: 192.0.2.1
  worker_ips: [192.0.2.2, 192.0.2.3]
auth:
  ssh_user: ubuntu
min_workers: 2
max_workers: 2

file_mounts:
  ~/raytok/raytok: raytok
  ~/raytok/pyproject.toml: pyproject.toml
  ~/raytok/README.md: README.md
  ~/raytok/LICENSE: LICENSE
  ~/.ray/auth_token: ~/.ray/auth_token

setup_commands:
  - python3.11 -m venv ~/raytok/env
  - cd ~/raytok && env/bin/pip install ".[cuda12,serve]" "ray[default]==2.61.*"
  - grep -q raytok/env ~/.bashrc || echo 'export PATH=~/raytok/env/bin:$PATH RAY_AUTH_MODE=token' >> ~/.bashrc

head_start_ray_commands:
  - ray stop
  - ray start --head --port=6379 --disable-usage-stats --autoscaling-config=~/ray_bootstrap_config.yaml
worker_start_ray_commands:
  - ray stop
  - ray start --address=$RAY_HEAD_IP:6379

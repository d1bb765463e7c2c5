# A TensorFlow benchmark with a parameter server, driven by the flags of tf_cnn_benchmarks.
#
#   trainit fleet run -f parameter-server.yaml --labels transport=grpc
#
# The figures go to results.csv, and the logs, traces and resource samples to trainit-runs/.
hosts:
  - {address: node1, user: ada, roles: [ps, worker], devices: [0], vars: {python: python3}}
  - {address: node2, user: bob, ssh-port: 2222, devices: [0], vars: {python: python3}}
  - {address: node3, user: cleo, ssh-port: 2200, devices: [], vars: {python: python3}} # no GPUs

framework: none
base-port: 5000
env: {RDMA_QP_QUEUE_DEPTH: "1024", UCX_TLS: "rc,cuda_copy"}
command:
  - "%{python}"
  - benchmark.py
  - --job_name=%{role}
  - --task_index=%{role_index}
  - --ps_hosts=%{endpoints.ps}
  - --worker_hosts=%{endpoints.worker}
roles:
  worker:
    args: [--batch_size=32, --num_batches=20, "--trace_file=trace_%{role}_%{role_index}.json"]
    first-args: [--graph_file=graph.txt]

metrics:
  images_per_sec: 'total images/sec: ([0-9.]+)'

fleet:
  build: # on this machine; the wheel is then installed on every host and removed again
    - run: rm -rf build dist && python3 -m pip wheel --quiet --no-deps -w dist .
      dir: convnet
      inputs: [convnet.py, pyproject.toml]
      products: dist/*.whl
      install: '%{python} -m pip install --quiet --no-index --upgrade --target site "$@"'
  paths: {PYTHONPATH: site}
  scripts: scripts
  collect: [trace_*.json, graph.txt]
  time-limit: 30m

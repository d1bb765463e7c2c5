# Every key that version 1 of the job file had in trainit 0.1.0.
version: 1
x-shared: &shared {PYTHONUNBUFFERED: 1}
command: ["%{python}", train.py, "--task=%{role}:%{role_index}", "--servers=%{endpoints.ps}", "%%{rank}"]
launcher: process
nproc-per-node: 2
framework: [torch, tensorflow]
base-port: 31000
env: {<<: *shared, VERSION: 3.10, ANSWER: no, PLACE: "%{rank} of %{world_size} at %{port+1}"}
flags-from-env:
  BATCH_SIZE: --batch_size
  ASYNC_MODE: {switch: --async_mode}
hyperparameter-style: bare-flags
workdir: /job
mpi-options: --bind-to core
remote-shell: builtin
platform: none
hosts:
  - address: 192.0.2.1
    roles: [worker, ps]
    devices: [0, 1]
    vars: {python: python3}
    ssh-host: gate
    ssh-port: 2222
    user: ada
    dir: jobs
    identity: key
    password-file: password
  - 192.0.2.2
leader: 192.0.2.1
nnodes: 2
node-rank: 0
role: worker
host-index: 0
node-name: first
job-id: 007
gang: on
gang-port: 31300
interface: eth7
token-file: token
trust-network: yes
data:
  - s3://box/all.tar.gz
  - more=hdfs://namenode:8020/more
  - {source: "gs://box/parts", dest: share, shard: true, unpack: never, roles: [worker], env: {A: b}}
  - source: https://files.test/one.zip
    dest: one
    sha256: e3b0c44298fc1c149afbf4c8996fb92427ae41e4649b934ca495991b7852b855
unpack: always
output:
  - out=s3://box/out
  - {dir: logs, url: "s3://box/logs/%{node_rank}"}
unsafe-entries: keep-links
max-entries: 1000
max-unpacked-size: 2GiB
idle-timeout: 10s
retry-timeout: 1m
connections: 4
prepared: false
join-timeout: 1h 30m
peer-timeout: 45
stall-timeout: 20m
max-restarts: 3
grace: 90s
keep-alive: 5m
log-dir: logs
log-prefix: on
log-format: json
log-ranks: 0,2-3
log-level: warning
run-dir: /scratch
termination-log: last-words
record: record
metrics: {loss: 'loss ([0-9.]+)'}
sample-interval: 2s
results: results.csv
labels: {model: resnet}
roles:
  worker: {args: [--model=resnet], first-args: --graph=graph.txt, env: {KIND: worker}, ending: awaited}
  ps: {command: 'serve --port %{port}', nproc-per-node: 1, ending: stopped}
setup:
  - pip install -r requirements.txt
  - {run: "%{python} setup.py build", dir: lib, env: {CC: gcc}, inputs: [src], roles: [worker]}
fleet:
  name: pinned
  user: bob
  ssh-port: 22
  dir: fleet
  identity: key
  password-file: password
  ssh-config: ssh-config
  ssh-options: [Compression=yes]
  connect-timeout: 10s
  binary: trainit
  exports: {CUDA_HOME: /opt/cuda}
  paths: {PYTHONPATH: lib/build}
  build:
    - run: make
      dir: lib
      env: {CC: gcc}
      inputs: [src]
      products: dist/*.whl
      dest: wheels
      install: pip install "$@"
      uninstall: pip uninstall -y lib
  scripts: src
  exclude: ["*.pt"]
  collect: [model.pt]
  keep: true
  time-limit: 2h
  runs: runs

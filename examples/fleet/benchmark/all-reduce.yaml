# The benchmark with no servers: a controller drives the workers, which never exit by themselves.
hosts:
  - {address: node1, user: ada, roles: [worker, controller], devices: [0], vars: {python: python3}}
  - {address: node2, user: bob, ssh-port: 2222, devices: [0], vars: {python: python3}}

framework: none
base-port: 5000
command:
  - "%{python}"
  - benchmark.py
  - --job_name=%{role}
  - --task_index=%{role_index}
  - --worker_hosts=%{endpoints.worker}
  - --variable_update=distributed_all_reduce
  - --batch_size=32
  - --num_batches=20
  - --trace_file=trace_%{role}_%{role_index}.json
roles:
  worker: {ending: stopped}
  controller: {ending: awaited, args: [--graph_file=graph.txt]}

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

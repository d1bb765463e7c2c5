# The benchmark on one machine, with no cluster flags.
hosts:
  - {address: node1, user: ada, devices: [0], vars: {python: python3}}

command: "%{python} benchmark.py --batch_size=32 --num_batches=20 --trace_file=trace_local.json --graph_file=graph.txt"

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

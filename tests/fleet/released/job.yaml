hosts: [{address: node1, user: ada}]
command: sh train.sh
env: {SEED: 1}
data:
  - {source: /shared/store/all.tar.gz, dest: all, sha256: DIGEST}
  - {source: /shared/store/all.tar.gz, dest: packed, unpack: never}
  - {source: /shared/store/parts, dest: share, shard: true, unpack: always}
  - code=git+/shared/store/origin@main
setup:
  - echo plain >>steps
  - {run: mkdir -p build && echo inputs >>build/steps, dir: code, env: {CC: gcc}, inputs: [version, ../share]}
metrics: {loss: "loss ([0-9.]+)"}
labels: {model: small}
fleet:
  scripts: src
  collect: [model]
  time-limit: 1h
  exports: {CUDA_HOME: /opt/cuda}
  paths: {PYTHONPATH: wheels}
  build:
    - run: echo built >>wheel
      dir: lib
      inputs: [source]
      products: wheel
      dest: wheels
      install: echo installed >>steps
      uninstall: echo uninstalling the wheel

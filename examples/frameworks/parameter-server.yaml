# A chief, two workers and a server, all on this machine. Give each entry its own address to spread them.
command: [python, tf_parameter_server.py]
framework: tensorflow
hosts:
  - {address: 127.0.0.1, roles: [chief, worker, worker, ps]}
env:
  # Lets the chief ride out a worker that is not listening yet.
  GRPC_FAIL_FAST: use_caller

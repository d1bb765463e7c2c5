# JAX for CPUs, in bin/python.
venv 'jax>=0.6'

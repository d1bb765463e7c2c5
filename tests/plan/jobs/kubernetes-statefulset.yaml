platform: kubernetes
args: [--nnodes=2, --leader=set-0.peers]
env: {KUBERNETES_SERVICE_HOST: 10.96.0.1}
nodes:
  - {dns: set-0.peers, is: worker 0}
  - {dns: set-1.peers, is: worker 1}

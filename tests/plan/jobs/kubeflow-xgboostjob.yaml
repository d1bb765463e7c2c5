platform: kubeflow
env: {MASTER_ADDR: j-master-0, MASTER_PORT: "9999", WORLD_SIZE: "2", WORKER_ADDRS: j-worker-0, KUBERNETES_SERVICE_HOST: 10.96.0.1}
nodes:
  - {dns: j-master-0, env: {RANK: "0"}, is: worker 0}
  - {dns: j-worker-0, env: {RANK: "1"}, is: worker 1}

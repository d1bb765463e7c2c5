# PyTorchJob. RANK counts pods and WORLD_SIZE counts the operator's eight processes a pod.
platform: kubeflow
env: {PET_NNODES: "2", PET_NPROC_PER_NODE: "8", WORLD_SIZE: "16", MASTER_ADDR: j-master-0, MASTER_PORT: "23456",
      PET_MASTER_ADDR: j-master-0, PET_MASTER_PORT: "23456", KUBERNETES_SERVICE_HOST: 10.96.0.1}
nodes:
  - {dns: j-master-0, env: {RANK: "0", PET_NODE_RANK: "0"}, is: worker 0}
  - {dns: j-worker-0, env: {RANK: "1", PET_NODE_RANK: "1"}, is: worker 1}

platform: kubeflow
env: {PET_NNODES: "2", PET_NPROC_PER_NODE: auto, KUBERNETES_SERVICE_HOST: 10.96.0.1}
nodes:
  - {dns: v2-7-worker-0, is: worker 0}
  - {dns: v2-7-worker-1, is: worker 1}

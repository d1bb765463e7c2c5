platform: kubeflow
env: {PADDLE_NNODES: "2", PADDLE_JOB_ID: j, KUBERNETES_SERVICE_HOST: 10.96.0.1}
nodes:
  - {dns: j-worker-0, env: {PADDLE_MASTER: "<j-worker-0>:36543"}, is: worker 0}
  - {dns: j-worker-1, env: {PADDLE_MASTER: "j-worker-0:36543"}, is: worker 1}

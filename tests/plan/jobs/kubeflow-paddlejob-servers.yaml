# No pod is told how many of the four are servers.
platform: kubeflow
size-needs-join: true
env: {PADDLE_NNODES: "4", PADDLE_JOB_ID: j, PADDLE_MASTER: "j-master-0:36543", KUBERNETES_SERVICE_HOST: 10.96.0.1}
nodes:
  - {dns: j-master-0, env: {PADDLE_SERVER_NUM: "1", PADDLE_MASTER: "<j-master-0>:36543"}, is: ps 0}
  - {dns: j-master-1, env: {PADDLE_SERVER_NUM: "1"}, is: ps 1}
  - {dns: j-worker-0, env: {PADDLE_TRAINER_NUM: "1"}, is: worker 0}
  - {dns: j-worker-1, env: {PADDLE_TRAINER_NUM: "1"}, is: worker 1}

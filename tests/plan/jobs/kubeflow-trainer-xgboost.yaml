platform: kubeflow
env: {DMLC_NUM_WORKER: "4", CUDA_VISIBLE_DEVICES: "0,1", DMLC_TRACKER_URI: j-node-0-0.j, DMLC_TRACKER_PORT: "29500", KUBERNETES_SERVICE_HOST: 10.96.0.1}
nodes:
  - {dns: j-node-0-0.j, env: {DMLC_TASK_ID: "0"}, is: worker 0}
  - {dns: j-node-0-1.j, env: {DMLC_TASK_ID: "1"}, is: worker 1}

platform: kubeflow
env: {JAX_NUM_PROCESSES: "2", JAX_COORDINATOR_ADDRESS: "j-node-0-0.j:29500", KUBERNETES_SERVICE_HOST: 10.96.0.1}
nodes:
  - {dns: j-node-0-0.j, env: {JAX_PROCESS_ID: "0", JOB_COMPLETION_INDEX: "0"}, is: worker 0}
  - {dns: j-node-0-1.j, env: {JAX_PROCESS_ID: "1", JOB_COMPLETION_INDEX: "1"}, is: worker 1}

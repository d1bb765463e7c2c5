platform: kubeflow
env: {NUM_PROCESSES: "2", COORDINATOR_ADDRESS: j-worker-0, COORDINATOR_PORT: "6666", KUBERNETES_SERVICE_HOST: 10.96.0.1}
nodes:
  - {dns: j-worker-0, env: {PROCESS_ID: "0"}, is: worker 0}
  - {dns: j-worker-1, env: {PROCESS_ID: "1"}, is: worker 1}

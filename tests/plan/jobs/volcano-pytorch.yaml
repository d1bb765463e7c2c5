platform: volcano
env: {VC_TASK_INDEX: "0", MASTER_ADDR: j-master-0.j, MASTER_PORT: "23456", WORLD_SIZE: "2", KUBERNETES_SERVICE_HOST: 10.96.0.1}
nodes:
  - {dns: j-master-0.j, env: {RANK: "0"}, is: worker 0}
  - {dns: j-worker-0.j, env: {RANK: "1"}, is: worker 1}

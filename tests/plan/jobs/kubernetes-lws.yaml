platform: kubernetes
env: {LWS_LEADER_ADDRESS: set-2.set.ns, LWS_GROUP_SIZE: "2", KUBERNETES_SERVICE_HOST: 10.96.0.1}
nodes:
  - {dns: set-2.set.ns, env: {LWS_WORKER_INDEX: "0"}, is: worker 0}
  - {dns: set-2-1.set.ns, env: {LWS_WORKER_INDEX: "1"}, is: worker 1}

# Two child Jobs of one pod each, so both pods have completion index 0.
platform: kubernetes
args: [--nnodes=2]
env: {JOB_COMPLETION_INDEX: "0", JOB_GLOBAL_REPLICAS: "2", KUBERNETES_SERVICE_HOST: 10.96.0.1}
nodes:
  - {dns: s-w-0-0.s, env: {JOB_GLOBAL_INDEX: "0"}, files: {etc/hosts: <s-w-0-0.s> s-w-0-0.s.ns.svc.cluster.local s-w-0-0}, is: worker 0}
  - {dns: s-w-1-0.s, env: {JOB_GLOBAL_INDEX: "1"}, files: {etc/hosts: <s-w-1-0.s> s-w-1-0.s.ns.svc.cluster.local s-w-1-0}, is: worker 1}

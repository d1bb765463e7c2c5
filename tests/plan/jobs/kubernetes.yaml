# An Indexed Job. Only /etc/hosts knows the subdomain.
platform: kubernetes
args: [--nnodes=2]
env: {KUBERNETES_SERVICE_HOST: 10.96.0.1}
nodes:
  - {dns: j-7-0.peers, env: {JOB_COMPLETION_INDEX: "0"}, files: {etc/hosts: <j-7-0.peers> j-7-0.peers.ns.svc.cluster.local j-7-0}, is: worker 0}
  - {dns: j-7-1.peers, env: {JOB_COMPLETION_INDEX: "1"}, files: {etc/hosts: <j-7-1.peers> j-7-1.peers.ns.svc.cluster.local j-7-1}, is: worker 1}

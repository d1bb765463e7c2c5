# Ranks do not follow the order of the addresses, and the cloud underneath may be Kubernetes.
platform: skypilot
env: {SKYPILOT_NODE_IPS: "<b>\n<a>", SKYPILOT_NUM_NODES: "2", KUBERNETES_SERVICE_HOST: 10.96.0.1}
nodes:
  - {dns: a, env: {SKYPILOT_NODE_RANK: "1"}, is: worker 1}
  - {dns: b, env: {SKYPILOT_NODE_RANK: "0"}, is: worker 0}

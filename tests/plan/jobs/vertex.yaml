platform: vertex
env: {CLOUD_ML_JOB_ID: "48", KUBERNETES_SERVICE_HOST: 10.96.0.1}
nodes:
  - dns: pool0-0
    env: {CLUSTER_SPEC: '{"cluster":{"workerpool0":["pool0-0:2222"],"workerpool1":["pool1-0:2222"]},"task":{"type":"workerpool0","index":0}}'}
    is: chief 0
  - dns: pool1-0
    env: {CLUSTER_SPEC: '{"cluster":{"workerpool0":["pool0-0:2222"],"workerpool1":["pool1-0:2222"]},"task":{"type":"workerpool1","index":0}}'}
    is: worker 1

platform: kubeflow
env: {KUBERNETES_SERVICE_HOST: 10.96.0.1}
nodes:
  - dns: j-chief-0.ns.svc
    env: {TF_CONFIG: '{"cluster":{"chief":["j-chief-0.ns.svc:2222"],"worker":["j-worker-0.ns.svc:2222"]},"task":{"type":"chief","index":0}}'}
    is: chief 0
  - dns: j-worker-0.ns.svc
    env: {TF_CONFIG: '{"cluster":{"chief":["j-chief-0.ns.svc:2222"],"worker":["j-worker-0.ns.svc:2222"]},"task":{"type":"worker","index":0}}'}
    is: worker 1

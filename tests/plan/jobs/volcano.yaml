# The svc plugin's files, with its variables switched off. A task of any other name trains, after the workers.
platform: volcano
env: {KUBERNETES_SERVICE_HOST: 10.96.0.1}
files: {etc/volcano/worker.host: j-worker-0.j, etc/volcano/aux-gpu.host: j-aux-gpu-0.j}
nodes:
  - {dns: j-aux-gpu-0.j, is: worker 1}
  - {dns: j-worker-0.j, is: worker 0}

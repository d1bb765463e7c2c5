# An MPI job with no launcher pod and no ssh plugin. The svc plugin lists the hosts, so it needs no token.
apiVersion: batch.volcano.sh/v1alpha1
kind: Job
metadata:
  name: train
spec:
  schedulerName: volcano
  minAvailable: 2
  plugins:
    svc: [--publish-not-ready-addresses=true]
  tasks:
    - name: worker
      replicas: 2
      template:
        spec:
          restartPolicy: Never
          initContainers:
            - name: install-trainit
              image: trainit
              args: [install, /trainit-bin]
              volumeMounts:
                - {name: trainit, mountPath: /trainit-bin}
          containers:
            - name: train
              image: your-training-image
              command: [/trainit-bin/trainit, --launcher=mpi, --]
              args: [python, train.py]
              volumeMounts:
                - {name: trainit, mountPath: /trainit-bin, readOnly: true}
                - {name: shm, mountPath: /dev/shm}
          volumes:
            - {name: trainit, emptyDir: {}}
            - {name: shm, emptyDir: {medium: Memory}}

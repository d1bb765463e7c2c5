# Two pods of an image that knows nothing of trainit: an init container copies the binary in.
apiVersion: v1
kind: Secret
metadata:
  name: train-token
stringData:
  token: replace-me # with the output of `openssl rand -hex 32`
---
apiVersion: v1
kind: Service
metadata:
  name: train
spec:
  clusterIP: None
  # Pods must find each other before they are ready.
  publishNotReadyAddresses: true
  selector:
    job-name: train
---
apiVersion: batch/v1
kind: Job
metadata:
  name: train
spec:
  completionMode: Indexed
  completions: 2
  parallelism: 2
  # A job ends on every pod together, so one pod has nothing to retry alone.
  backoffLimit: 0
  template:
    spec:
      subdomain: train
      restartPolicy: Never
      terminationGracePeriodSeconds: 120
      initContainers:
        - name: install-trainit
          image: trainit
          args: [install, /trainit-bin]
          volumeMounts:
            - {name: trainit, mountPath: /trainit-bin}
      containers:
        - name: train
          image: your-training-image
          command: [/trainit-bin/trainit, --nnodes=2, --nproc-per-node=auto, --]
          args: [python, train.py]
          env:
            - name: TRAINIT_TOKEN
              valueFrom:
                secretKeyRef: {name: train-token, key: token}
          volumeMounts:
            - {name: trainit, mountPath: /trainit-bin, readOnly: true}
            - {name: shm, mountPath: /dev/shm}
      volumes:
        - {name: trainit, emptyDir: {}}
        - {name: shm, emptyDir: {medium: Memory}}

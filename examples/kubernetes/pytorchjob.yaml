# Kubeflow's operator gives the node count, the ranks and the leader; `auto` takes its nprocPerNode.
apiVersion: kubeflow.org/v1
kind: PyTorchJob
metadata:
  name: train
spec:
  nprocPerNode: "2"
  pytorchReplicaSpecs:
    Master:
      replicas: 1
      restartPolicy: Never
      template: &pod
        spec:
          initContainers:
            - name: install-trainit
              image: trainit
              args: [install, /trainit-bin]
              volumeMounts:
                - {name: trainit, mountPath: /trainit-bin}
          containers:
            - name: pytorch
              image: your-training-image
              command: [/trainit-bin/trainit, --nproc-per-node=auto, --]
              args: [python, train.py]
              volumeMounts:
                - {name: trainit, mountPath: /trainit-bin, readOnly: true}
                - {name: shm, mountPath: /dev/shm}
          volumes:
            - {name: trainit, emptyDir: {}}
            - {name: shm, emptyDir: {medium: Memory}}
    Worker:
      replicas: 3
      restartPolicy: Never
      template: *pod

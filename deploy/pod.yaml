# A pod whose containers share 10 GiB on each card. The image needs devpool: `pip install` its wheel.
# Each container that uses the GPU repeats `command`, `env` and `volumeMounts`, and runs as one user.
apiVersion: v1
kind: Pod
metadata:
  name: train
spec:
  restartPolicy: Never
  containers:
    - name: train
      image: IMAGE
      # `devpool run` applies the cap to any CUDA program. The variables alone would not.
      command: [devpool, run, --]
      args: [python, train.py]
      env:
        - name: POD_UID
          valueFrom:
            fieldRef:
              fieldPath: metadata.uid
        - name: DEVPOOL_OUTER_GROUPS
          value: pod-$(POD_UID)/gpu=10G
        - name: DEVPOOL_CONTEXT_CHARGE
          value: measured
        - name: DEVPOOL_DIR
          value: /devpool
      volumeMounts:
        - name: devpool
          mountPath: /devpool
      resources:
        limits:
          nvidia.com/gpu: 1 # or one share of a time-sliced card
  volumes:
    # The node's exporter reads this directory, and the event log in it outlives the pod. Make it at
    # boot with this line in /etc/tmpfiles.d/devpool.conf:
    #   d /dev/shm/devpool 1777 root root
    # If the node need not see the pod, `emptyDir: {medium: Memory}` is enough for the cap.
    - name: devpool
      hostPath:
        path: /dev/shm/devpool
        type: Directory

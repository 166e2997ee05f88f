# A job that goes on where it was after a preemption, with no checkpoint code of its own.
# The chart needs snapshots.enabled=true, and a repository that every node reaches.
apiVersion: v1
kind: PersistentVolumeClaim
metadata: {name: run-17}
spec:
  accessModes: [ReadWriteMany]
  resources: {requests: {storage: 100Gi}}
---
apiVersion: batch/v1
kind: Job
metadata: {name: run-17}
spec:
  backoffLimit: 3
  # The next pod must not start before the last snapshot is stored.
  podReplacementPolicy: Failed
  podFailurePolicy:
    rules:
      - {action: Ignore, onPodConditions: [{type: DisruptionTarget}]}
      - {action: Ignore, onExitCodes: {operator: In, values: [143]}}
  template:
    spec:
      restartPolicy: Never
      # The last snapshot is taken and stored within this.
      terminationGracePeriodSeconds: 300
      # Unless NVIDIA's runtime is the nodes' default, or the chart has devicePlugin.gpuKind:
      # runtimeClassName: nvidia
      securityContext:
        runAsNonRoot: true
        runAsUser: 1000
        runAsGroup: 1000
        fsGroup: 1000
        # A file whose mode changes no longer fits a snapshot.
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: train
          image: docker.io/pytorch/pytorch:2.11.0-cuda13.0-cudnn9-runtime
          command: [gpuckpt, run, --repo=daemon, --name=run-17, --snapshot-every=10m, --keep=2, --]
          # A snapshot cannot hold a worker that was forked after CUDA had started, so give a DataLoader
          # multiprocessing_context="spawn".
          args: [python, train.py]
          workingDir: /job
          env:
            - {name: GPUCKPT_NAME, value: run-17}
            # The job maps the kernels that torch.compile leaves there, so a restore needs them too.
            - {name: HOME, value: /job}
            - {name: TORCHINDUCTOR_CACHE_DIR, value: /job/inductor}
            - {name: USER, value: trainer}
          # The memory also holds a snapshot while that is taken.
          resources:
            limits: {gpuckpt.io/gpu-share: 1, memory: 192Gi}
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: work, mountPath: /job}
            - {name: shm, mountPath: /dev/shm}
      volumes:
        - {name: work, persistentVolumeClaim: {claimName: run-17}}
        # A DataLoader's workers need more than the default 64 MiB.
        - {name: shm, emptyDir: {medium: Memory}}

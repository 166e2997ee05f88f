# vLLM from its own image. The first pod starts plainly and leaves a snapshot, from which each later one starts.
# The chart needs snapshots.enabled=true.
apiVersion: v1
kind: PersistentVolumeClaim
metadata: {name: llama-home}
spec:
  accessModes: [ReadWriteMany]
  resources: {requests: {storage: 50Gi}}
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: llama}
spec:
  replicas: 1
  selector: {matchLabels: {app: llama}}
  template:
    metadata: {labels: {app: llama}}
    spec:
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
        - name: vllm
          image: docker.io/vllm/vllm-openai:v0.26.0
          command: [gpuckpt, run, --repo=daemon, --name=llama, --discard, --keep=2,
                    "--snapshot-when-ready=http://127.0.0.1:8000/health", --pid-file=/tmp/started, --]
          args: [vllm, serve, meta-llama/Meta-Llama-3-8B, --port=8000]
          env:
            - {name: GPUCKPT_NAME, value: llama}
            # The server maps the kernels that it has compiled there, so a restore needs them too.
            - {name: HOME, value: /home/llama}
            - {name: USER, value: llama}
            - {name: TORCHINDUCTOR_CACHE_DIR, value: /home/llama/inductor}
            - {name: HF_TOKEN, valueFrom: {secretKeyRef: {name: hugging-face, key: token, optional: true}}}
            # A snapshot can hold neither a forked worker, nor a socket on one pod's own address.
            - {name: VLLM_WORKER_MULTIPROC_METHOD, value: spawn}
            - {name: VLLM_HOST_IP, value: 127.0.0.1}
            - {name: GLOO_SOCKET_IFNAME, value: lo}
            - {name: NCCL_SOCKET_IFNAME, value: lo}
          ports: [{name: http, containerPort: 8000}]
          # The file is there once the server is restored, or its snapshot is taken. No client is in its way then.
          startupProbe:
            exec: {command: [test, -e, /tmp/started]}
            periodSeconds: 1
            failureThreshold: 1800
          readinessProbe:
            tcpSocket: {port: http}
            periodSeconds: 1
          # It passes while the server is off its GPU, and does not wake it.
          livenessProbe:
            exec: {command: [gpuckpt, status, --tree, "1"]}
            periodSeconds: 30
            timeoutSeconds: 10
            failureThreshold: 5
          # The memory also holds the server's image, and its snapshot while that is taken.
          resources:
            limits: {gpuckpt.io/gpu-share: 1, memory: 64Gi}
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: home, mountPath: /home/llama}
      volumes:
        - {name: home, persistentVolumeClaim: {claimName: llama-home}}
---
apiVersion: v1
kind: Service
metadata: {name: llama}
spec:
  selector: {app: llama}
  ports: [{name: http, port: 8000, targetPort: http}]

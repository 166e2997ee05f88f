# Three models on one GPU, behind one OpenAI-compatible endpoint. They need not fit together.
apiVersion: v1
kind: ConfigMap
metadata: {name: models}
data:
  models.toml: |
    listen = "0.0.0.0:8000"

    [models.qwen]
    command = ["vllm", "serve", "Qwen/Qwen2.5-7B-Instruct", "--host", "127.0.0.1", "--port", "{port}"]

    [models.coder]
    command = ["vllm", "serve", "Qwen/Qwen2.5-Coder-7B-Instruct", "--host", "127.0.0.1", "--port", "{port}"]

    [models.phi]
    command = ["vllm", "serve", "microsoft/phi-4", "--host", "127.0.0.1", "--port", "{port}"]
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: models}
spec:
  replicas: 1
  selector: {matchLabels: {app: models}}
  template:
    metadata: {labels: {app: models}}
    spec:
      # Unless NVIDIA's runtime is the nodes' default, or the chart has devicePlugin.gpuKind:
      # runtimeClassName: nvidia
      securityContext:
        runAsNonRoot: true
        runAsUser: 1000
        runAsGroup: 1000
        fsGroup: 1000
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: router
          image: docker.io/vllm/vllm-openai:v0.26.0
          command: [gpuckpt, serve, /etc/models/models.toml]
          env:
            - {name: HOME, value: /home/models}
            - {name: USER, value: models}
            - {name: GPUCKPT_API_KEY, valueFrom: {secretKeyRef: {name: models, key: api-key}}}
          ports: [{name: http, containerPort: 8000}]
          # The router answers these itself, and restarts a server that dies.
          readinessProbe: {httpGet: {path: /health, port: http}}
          livenessProbe: {httpGet: {path: /health, port: http}}
          # The memory also holds the weights of the models that are off the GPU.
          resources:
            limits: {gpuckpt.io/gpu-share: 1, memory: 96Gi}
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: config, mountPath: /etc/models}
            - {name: home, mountPath: /home/models}
      volumes:
        - {name: config, configMap: {name: models}}
        - {name: home, emptyDir: {}}
---
apiVersion: v1
kind: Service
metadata: {name: models}
spec:
  selector: {app: models}
  ports: [{name: http, port: 8000, targetPort: http}]

# Build it from deploy/Containerfile. The tag's default is the chart's appVersion. It may be TAG@DIGEST, or @DIGEST.
image:
  repository: gpuckpt
  tag: ""
  pullPolicy: IfNotPresent
imagePullSecrets: []

# Only nodes with this label run gpuckpt. NVIDIA's device plugin must not offer their GPUs too.
nodeSelector:
  gpuckpt.io/enabled: "true"
affinity: {}
podAnnotations: {}
tolerations:
  - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
# The class whose runtime is NVIDIA's, unless that is the nodes' default. It brings the driver.
runtimeClassName: ""
priorityClassName: system-node-critical
# One of your own, such as one whose identity may use the bucket. gpuckpt itself needs no rights in the API.
serviceAccountName: ""

daemon:
  # The least time that a busy pod keeps its GPU while others wait.
  turn: 5s
  # The host memory that images may take before some go to the disk, such as 200G.
  hostBudget: ""
  # Whether it runs keepers, which take about 400 MiB of each GPU for each user.
  keeper: true
  # Leave the memory without a limit: the page cache of the snapshots counts against it.
  resources:
    requests: {cpu: 500m, memory: 512Mi}
  # Such as the AWS_* variables of a bucket.
  env: []
  envFrom: []

devicePlugin:
  # How many containers may have one GPU.
  shares: 8
  # The kind of NVIDIA's CDI devices, such as nvidia.com/gpu. If empty, pods get NVIDIA_VISIBLE_DEVICES.
  gpuKind: ""
  resources:
    requests: {cpu: 10m, memory: 32Mi}
    limits: {memory: 256Mi}

snapshots:
  # Read the security page first: the daemon then runs CRIU on the pods' processes.
  enabled: false
  # s3://BUCKET/PREFIX. If empty, the repository is on the volume.
  url: ""
  # Any volume that only root can write. For pods that move between nodes, use a shared one, as in
  # {persistentVolumeClaim: {claimName: snapshots}}.
  volume:
    hostPath: {path: /var/lib/gpuckpt/repository, type: DirectoryOrCreate}
  # How much the node's cache may take, such as 500G. If empty, half of its file system.
  cacheLimit: ""

metrics:
  port: 9464
  # It needs the Prometheus Operator.
  serviceMonitor:
    enabled: false
    interval: 15s
    labels: {}
  # A ConfigMap that Grafana's sidecar picks up.
  dashboard:
    enabled: false
    labels:
      grafana_dashboard: "1"

# Folders of the node.
paths:
  runtime: /run/gpuckpt
  copies: /var/lib/gpuckpt/cdi
  cache: /var/cache/gpuckpt
  cdiSpecs: /var/run/cdi
  devicePlugins: /var/lib/kubelet/device-plugins
  podLogs: /var/log/pods

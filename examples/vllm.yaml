# Stock vLLM on GPUs, refitted over RDMA. docs/gpu.md has the chart's values.
# Give your trainer's pods the labels  app: trainer  and  kuberefit.dev/job: vllm
apiVersion: kuberefit.dev/v1alpha1
kind: RefitJob
metadata:
  name: vllm
spec:
  trainer:
    selector:
      matchLabels: {app: trainer}
  inference:
    selector:
      matchLabels: {app: vllm}
  agent:
    resources:
      # On a busy node, CPU time follows requests, and the sidecar verifies on several threads.
      requests: {cpu: 8, memory: 512Mi}
    sharedMemory: 160Gi  # Qwen3-32B is 61 GiB, and one trainer pod would hold it twice.
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: vllm
spec:
  replicas: 2
  selector:
    matchLabels: {app: vllm}
  template:
    metadata:
      labels:
        app: vllm
        kuberefit.dev/job: vllm
    spec:
      enableServiceLinks: false  # The Service below would set VLLM_PORT, which vLLM reads.
      containers:
        - name: vllm
          image: vllm/vllm-openai:v0.35.0
          command: [vllm, serve, Qwen/Qwen3-32B]
          args:
            - --tensor-parallel-size=4
            - --load-format=dummy  # The pod is not Ready until it holds a version.
          ports:
            - {name: http, containerPort: 8000}
          readinessProbe:
            httpGet: {path: /health, port: http}
          resources:
            requests: {cpu: 16, memory: 96Gi}
            # The sidecar gets the RDMA device, from the chart's agent.devices.
            limits: {nvidia.com/gpu: 4}
          volumeMounts:
            - {name: shm, mountPath: /dev/shm}
      volumes:
        - {name: shm, emptyDir: {medium: Memory, sizeLimit: 16Gi}}
---
apiVersion: v1
kind: Service
metadata:
  name: vllm
spec:
  selector: {app: vllm}
  ports:
    - {name: http, port: 8000}

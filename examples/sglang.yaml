# Stock SGLang on GPUs, refitted over RDMA. docs/gpu.md has the chart's values.
# Give your trainer's pods the labels  app: trainer  and  kuberefit.dev/job: sglang
# Before SGLang 1.0, pass --admin-api-key, or its own control routes are open to the network.
apiVersion: kuberefit.dev/v1alpha1
kind: RefitJob
metadata:
  name: sglang
spec:
  trainer:
    selector:
      matchLabels: {app: trainer}
  inference:
    selector:
      matchLabels: {app: sglang}
  agent:
    resources:
      # On a busy node, CPU time follows requests, and the sidecar verifies on several threads.
      requests: {cpu: 8, memory: 512Mi}
    sharedMemory: 160Gi  # Qwen3-30B-A3B is 57 GiB, and one trainer pod would hold it twice.
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: sglang
spec:
  replicas: 2
  selector:
    matchLabels: {app: sglang}
  template:
    metadata:
      labels:
        app: sglang
        kuberefit.dev/job: sglang
    spec:
      enableServiceLinks: false  # The Service below would set SGLANG_PORT, which SGLang reads.
      containers:
        - name: sglang
          image: lmsysorg/sglang:v1.0.1
          command: [sglang, serve]
          args:
            - --model-path=Qwen/Qwen3-30B-A3B
            - --host=0.0.0.0
            - --tp-size=4
            - --ep-size=4
            - --load-format=dummy  # The pod is not Ready until it holds a version.
          ports:
            - {name: http, containerPort: 30000}
          readinessProbe:
            tcpSocket: {port: http}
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
  name: sglang
spec:
  selector: {app: sglang}
  ports:
    - {name: http, port: 30000}

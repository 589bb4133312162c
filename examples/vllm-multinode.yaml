# One vLLM replica across two pods of 8 GPUs, as a LeaderWorkerSet. The follower has no HTTP server:
# its sidecar only stages, and the leader's drives the install. See docs/gpu.md.
# Give your trainer's pods the labels  app: trainer  and  kuberefit.dev/job: vllm-multinode
apiVersion: kuberefit.dev/v1alpha1
kind: RefitJob
metadata:
  name: vllm-multinode
spec:
  trainer:
    selector:
      matchLabels: {app: trainer}
  inference:
    selector:
      matchLabels: {app: vllm-multinode}
    replicaLabel: leaderworkerset.sigs.k8s.io/group-key
  agent:
    resources:
      # On a busy node, CPU time follows requests, and the sidecar verifies on several threads.
      requests: {cpu: 8, memory: 512Mi}
    sharedMemory: 512Gi  # Qwen3-235B is 438 GiB, and each pod stages one pipeline stage of it.
---
apiVersion: leaderworkerset.x-k8s.io/v1
kind: LeaderWorkerSet
metadata:
  name: vllm-multinode
spec:
  replicas: 2
  leaderWorkerTemplate:
    size: 2
    restartPolicy: RecreateGroupOnPodRestart  # The sidecar restarts within its container.
    workerTemplate:
      metadata:
        labels:
          app: vllm-multinode
          kuberefit.dev/job: vllm-multinode
      spec:
        containers:
          - name: vllm
            image: vllm/vllm-openai:v0.35.0
            command: [bash, -c]
            args:
              - >-
                [ "$LWS_WORKER_INDEX" = 0 ] || follower=--headless;
                exec vllm serve Qwen/Qwen3-235B-A22B $follower
                --nnodes=2 --node-rank="$LWS_WORKER_INDEX" --master-addr="$LWS_LEADER_ADDRESS"
                --tensor-parallel-size=8 --pipeline-parallel-size=2 --enable-expert-parallel
                --load-format=dummy
            resources:
              requests: {cpu: 64, memory: 320Gi}
              # This RDMA device is for NCCL. The sidecar's comes from the chart's agent.devices.
              limits: {nvidia.com/gpu: 8, rdma/hca_shared_devices_a: 1}
            securityContext:
              capabilities: {add: [IPC_LOCK]}
            volumeMounts:
              - {name: shm, mountPath: /dev/shm}
        volumes:
          - {name: shm, emptyDir: {medium: Memory, sizeLimit: 32Gi}}
---
apiVersion: v1
kind: Service
metadata:
  name: vllm-leaders
spec:
  selector:
    app: vllm-multinode
    leaderworkerset.sigs.k8s.io/worker-index: "0"
  ports:
    - {name: http, port: 8000}

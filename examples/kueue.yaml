# A trainer under Kueue, for the RefitJob of vllm.yaml. Kueue counts only what this template asks for.
# So the sidecar's CPU and memory are taken out of the trainer's requests, which should allow for them.
apiVersion: batch/v1
kind: Job
metadata:
  name: trainer
  labels: {kueue.x-k8s.io/queue-name: training}
spec:
  template:
    metadata:
      labels:
        app: trainer
        kuberefit.dev/job: vllm
    spec:
      restartPolicy: Never
      containers:
        - name: trainer
          image: registry.example.com/rl/training:1  # Yours, with kuberefit.
          command: [torchrun, --nproc-per-node=8, /app/train.py]
          resources:
            requests: {cpu: 72, memory: 512Gi}
            limits: {nvidia.com/gpu: 8}

# A JobSet that starts its trainer once its engines are up. Until there is a version, those are Ready
# without one. On dummy weights, they refuse requests meanwhile.
apiVersion: kuberefit.dev/v1alpha1
kind: RefitJob
metadata:
  name: jobset
spec:
  trainer:
    selector:
      matchLabels: {jobset.sigs.k8s.io/replicatedjob-name: trainer}
  inference:
    selector:
      matchLabels: {jobset.sigs.k8s.io/replicatedjob-name: engines}
  agent:
    sharedMemory: 32Gi
---
apiVersion: jobset.x-k8s.io/v1alpha2
kind: JobSet
metadata:
  name: jobset
spec:
  successPolicy: {operator: All, targetReplicatedJobs: [trainer]}
  replicatedJobs:
    - name: engines
      replicas: 2
      template:
        spec:
          template:
            metadata:
              labels: {kuberefit.dev/job: jobset}
            spec:
              restartPolicy: OnFailure
              containers:
                - name: vllm
                  image: vllm/vllm-openai:v0.35.0
                  command: [vllm, serve, Qwen/Qwen3-8B, --load-format=dummy]
                  readinessProbe:
                    httpGet: {path: /health, port: 8000}
                  resources:
                    requests: {cpu: 8, memory: 64Gi}
                    limits: {nvidia.com/gpu: 1}
    - name: trainer
      dependsOn: [{name: engines, status: Ready}]
      template:
        spec:
          template:
            metadata:
              labels: {kuberefit.dev/job: jobset}
            spec:
              restartPolicy: Never
              containers:
                - name: trainer
                  image: registry.example.com/rl/training:1  # Yours, with kuberefit.
                  command: [torchrun, --nproc-per-node=8, /app/train.py]
                  resources:
                    requests: {cpu: 64, memory: 512Gi}
                    limits: {nvidia.com/gpu: 8}

# A RayJob whose program starts both the trainer and the engines, as verl's and SkyRL's do.
# Any worker may hold either, so the RefitJob has no selectors. A pod is Ready until an engine starts in it.
apiVersion: kuberefit.dev/v1alpha1
kind: RefitJob
metadata:
  name: rayjob
spec:
  agent:
    sharedMemory: 128Gi
---
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: rayjob
spec:
  entrypoint: python /app/train.py
  shutdownAfterJobFinishes: true
  rayClusterSpec:
    headGroupSpec:
      template:
        metadata:
          labels: {kuberefit.dev/job: rayjob}  # So that the driver can use kuberefit.Client.
        spec:
          containers:
            - name: ray
              image: registry.example.com/rl/training:1  # Yours, with Ray and kuberefit.
    workerGroupSpecs:
      - groupName: gpus
        replicas: 2
        minReplicas: 2
        maxReplicas: 2
        template:
          metadata:
            labels: {kuberefit.dev/job: rayjob}
          spec:
            containers:
              - name: ray
                image: registry.example.com/rl/training:1
                resources:
                  requests: {cpu: 64, memory: 512Gi}
                  limits: {nvidia.com/gpu: 8}

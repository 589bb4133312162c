apiVersion: kuberefit.dev/v1alpha1
kind: RefitJob
metadata:
  name: grpo  # Pods join with the label  kuberefit.dev/job: grpo
spec:
  trainer:
    selector:
      matchLabels: {app: trainer}
  inference:
    selector:
      matchLabels: {app: engine}
    maxUnavailable: 1
  agent:
    sharedMemory: 1Gi

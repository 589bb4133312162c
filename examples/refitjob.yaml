apiVersion: kuberefit.dev/v1alpha1
kind: RefitJob
metadata:
  name: grpo  # Pods join with the label  kuberefit.dev/job: grpo
spec:
  trainer:
    selector:  # Only these pods may publish.
      matchExpressions: [{key: app, operator: In, values: [trainer, push]}]
  inference:
    selector:
      matchLabels: {app: engine}
    maxUnavailable: 1
  agent:
    sharedMemory: 1Gi

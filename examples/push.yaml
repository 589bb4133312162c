# Sends a checkpoint on a volume to the engines of the job grpo, and completes when they serve it.
# If the job's trainer is running, the push is refused. Add --replace to take its place.
apiVersion: batch/v1
kind: Job
metadata: {name: push}
spec:
  backoffLimit: 0
  template:
    metadata:
      labels:
        app: push  # The job's trainer selector matches it, so it may publish.
        kuberefit.dev/job: grpo
    spec:
      restartPolicy: Never
      containers:
        - name: push
          image: localhost/kuberefit-agent:0.3.0
          args: [push, /checkpoints/best]
          securityContext:
            runAsNonRoot: true
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
            seccompProfile: {type: RuntimeDefault}
          volumeMounts: [{name: checkpoints, mountPath: /checkpoints, readOnly: true}]
      volumes:
        - name: checkpoints
          persistentVolumeClaim: {claimName: checkpoints}

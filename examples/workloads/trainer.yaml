apiVersion: apps/v1
kind: Deployment
metadata:
  name: trainer
spec:
  replicas: 1
  strategy: {type: Recreate}  # A second trainer is refused while the first is running.
  selector:
    matchLabels: {app: trainer}
  template:
    metadata:
      labels:
        app: trainer
        kuberefit.dev/job: grpo  # All that kuberefit asks of a pod.
    spec:
      terminationGracePeriodSeconds: 5
      containers:
        - name: trainer
          image: workload
          command: [torchrun, --nproc-per-node=2, --master-addr=127.0.0.1, --master-port=29500, /code/trainer.py]
          readinessProbe:
            tcpSocket: {port: 8000}
            periodSeconds: 1
          securityContext:
            runAsUser: 1000
            runAsNonRoot: true
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
            seccompProfile: {type: RuntimeDefault}
          volumeMounts:
            - {name: code, mountPath: /code}
      volumes:
        - {name: code, configMap: {name: workloads}}
---
apiVersion: v1
kind: Service
metadata:
  name: trainer
spec:
  selector: {app: trainer}
  ports:
    - port: 8000

apiVersion: apps/v1
kind: Deployment
metadata:
  name: engine
spec:
  replicas: 2
  selector:
    matchLabels: {app: engine}
  template:
    metadata:
      labels:
        app: engine
        kuberefit.dev/job: grpo  # All that kuberefit asks of a pod.
    spec:
      terminationGracePeriodSeconds: 5
      containers:
        - name: engine
          image: workload
          command: [python, /code/engine.py]
          readinessProbe:
            tcpSocket: {port: 8000}
            periodSeconds: 1
          securityContext:
            runAsUser: 2000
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
  name: engine
spec:
  selector: {app: engine}
  ports:
    - port: 8000

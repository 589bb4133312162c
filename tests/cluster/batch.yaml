# A trainer that publishes three versions and exits at once, and an engine that comes later.
apiVersion: kuberefit.dev/v1alpha1
kind: RefitJob
metadata: {name: batch}
spec:
  inference: {selector: {matchLabels: {app: late}}}
---
apiVersion: batch/v1
kind: Job
metadata: {name: batch}
spec:
  template:
    metadata:
      labels: {kuberefit.dev/job: batch}
    spec:
      restartPolicy: Never
      terminationGracePeriodSeconds: 600
      containers:
        - name: trainer
          image: localhost/kuberefit-examples:0.3.0
          command: [python, -c]
          args:
            - |
              import sys, kuberefit
              sys.path.append("/code")
              from trainer import Model
              publisher = kuberefit.Publisher(Model())
              for version in (1, 2, 3):
                  publisher.publish(version)
          securityContext:
            runAsNonRoot: true
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
            seccompProfile: {type: RuntimeDefault}
          volumeMounts: [{name: code, mountPath: /code}]
      volumes: [{name: code, configMap: {name: workloads}}]
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: late}
spec:
  replicas: 0
  selector:
    matchLabels: {app: late}
  template:
    metadata:
      labels: {app: late, kuberefit.dev/job: batch}
    spec:
      terminationGracePeriodSeconds: 1
      containers:
        - name: engine
          image: localhost/kuberefit-examples:0.3.0
          command: [python, /code/engine.py]
          securityContext:
            runAsNonRoot: true
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
            seccompProfile: {type: RuntimeDefault}
          volumeMounts: [{name: code, mountPath: /code}]
      volumes: [{name: code, configMap: {name: workloads}}]

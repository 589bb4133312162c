# A job with a store, whose trainer publishes twelve versions and exits at once.
apiVersion: kuberefit.dev/v1alpha1
kind: RefitJob
metadata:
  name: kept
  labels: {again: "true"}
spec:
  inference: {selector: {matchLabels: {app: kept}}}
  store: {claimName: checkpoints}
---
apiVersion: batch/v1
kind: Job
metadata: {name: kept}
spec:
  template:
    metadata:
      labels: {kuberefit.dev/job: kept}
    spec:
      restartPolicy: Never
      terminationGracePeriodSeconds: 600
      containers:
        - name: trainer
          image: localhost/kuberefit-examples:0.3.0
          command: [python, -c]
          args:
            - |
              import sys, time, kuberefit, torch
              sys.path.append("/code")
              from trainer import Model
              model, client = Model().requires_grad_(False), kuberefit.Client()
              publisher = kuberefit.Publisher(model)
              for version in range(1, 13):
                  while version > 1 and version - 1 not in client.status().stored_revisions:
                      time.sleep(0.1)
                  for parameter in model.parameters():
                      flat = parameter.view(-1)
                      flat.copy_(torch.arange(len(flat)) % 13 - 6)
                      flat[::199] = version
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
metadata: {name: kept}
spec:
  selector:
    matchLabels: {app: kept}
  template:
    metadata:
      labels: {app: kept, kuberefit.dev/job: kept}
    spec:
      terminationGracePeriodSeconds: 1
      containers:
        - name: engine
          image: localhost/kuberefit-examples:0.3.0
          command: [python, -uc]
          args:
            - |
              import hashlib, sys, time, kuberefit
              sys.path.append("/code")
              from engine import Model
              model = Model(0, 1)
              receiver = kuberefit.Receiver(model)
              while True:
                  if receiver.update():
                      held = b"".join(each.numpy().tobytes() for each in model.parameters())
                      print("serves", receiver.version, hashlib.sha256(held).hexdigest())
                  time.sleep(0.1)
          securityContext:
            runAsNonRoot: true
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
            seccompProfile: {type: RuntimeDefault}
          volumeMounts: [{name: code, mountPath: /code}]
      volumes: [{name: code, configMap: {name: workloads}}]

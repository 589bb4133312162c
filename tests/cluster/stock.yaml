# The example's engine in an image that has no kuberefit, and finds torch by its own PYTHONPATH.
apiVersion: v1
kind: Pod
metadata:
  name: engine-stock
  labels: {app: engine, kuberefit.dev/job: grpo, leaderworkerset.sigs.k8s.io/name: stock}
spec:
  shareProcessNamespace: true
  terminationGracePeriodSeconds: 1
  containers:
    - name: engine
      image: localhost/stock:test
      command: [python3, /code/engine.py]
      readinessProbe:
        tcpSocket: {port: 8000}
        periodSeconds: 1
      securityContext:
        runAsUser: 3000
        runAsNonRoot: true
        readOnlyRootFilesystem: true
        allowPrivilegeEscalation: false
        capabilities: {drop: [ALL]}
        seccompProfile: {type: RuntimeDefault}
      volumeMounts:
        - {name: code, mountPath: /code}
        - {name: packages, mountPath: /packages, readOnly: true}
        - {name: tmp, mountPath: /tmp}
  volumes:
    - {name: code, configMap: {name: workloads}}
    - {name: packages, persistentVolumeClaim: {claimName: packages}}
    - {name: tmp, emptyDir: {}}

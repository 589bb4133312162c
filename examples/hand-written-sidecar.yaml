# For clusters that forbid webhooks: an engine with all that the webhook would have added.
# It joins the RefitJob grpo. Apply it after `kubectl apply -k examples`.
apiVersion: v1
kind: Pod
metadata:
  name: engine-by-hand
  labels:
    app: engine
    kuberefit.dev/job: grpo
spec:
  terminationGracePeriodSeconds: 5
  securityContext:
    runAsNonRoot: true
    seccompProfile: {type: RuntimeDefault}
  initContainers:
    - name: kuberefit-agent  # The operator knows the sidecar by this name.
      image: localhost/kuberefit-agent:0.3.0
      restartPolicy: Always
      args:
        - agent
        - --job=$(POD_NAMESPACE)/grpo
        - --role=inference  # Or trainer, or auto for a pod that may hold both.
        - --socket=/run/kuberefit/agent.sock
        - --pod=$(POD_NAME)
        - --http-host=$(POD_IP)
        - --http-port=7631
      env:
        - {name: KUBEREFIT_RENDEZVOUS_FILE, value: /var/run/secrets/kuberefit-address/address}
        - {name: POD_NAMESPACE, valueFrom: {fieldRef: {fieldPath: metadata.namespace}}}
        - {name: POD_NAME, valueFrom: {fieldRef: {fieldPath: metadata.name}}}
        - {name: POD_IP, valueFrom: {fieldRef: {fieldPath: status.podIP}}}
      ports:
        - {name: kuberefit-http, containerPort: 7631}
      readinessProbe:
        httpGet: {path: /readyz, port: 7631}
        periodSeconds: 1
        timeoutSeconds: 5
        failureThreshold: 1
      securityContext:
        allowPrivilegeEscalation: false
        capabilities: {drop: [ALL]}
      volumeMounts:
        - {name: kuberefit, mountPath: /run/kuberefit}
        - {name: kuberefit-token, mountPath: /var/run/secrets/kuberefit, readOnly: true}
        - {name: kuberefit-address, mountPath: /var/run/secrets/kuberefit-address, readOnly: true}
  containers:
    - name: engine
      image: localhost/kuberefit-examples:0.3.0
      command: [python, /code/engine.py]
      readinessProbe:
        tcpSocket: {port: 8000}
        periodSeconds: 1
      securityContext:
        allowPrivilegeEscalation: false
        capabilities: {drop: [ALL]}
      volumeMounts:
        - {name: kuberefit, mountPath: /run/kuberefit}
        - {name: code, mountPath: /code}
  volumes:
    - {name: kuberefit, emptyDir: {medium: Memory, sizeLimit: 1Gi}}
    - {name: kuberefit-token, secret: {secretName: refit-grpo.token}}
    - name: kuberefit-address
      secret:
        secretName: refit-grpo
        items: [{key: read-address, path: address}]  # A pod that publishes takes the key `address`.
    - {name: code, configMap: {name: workloads}}

# Weights travel on ports that each agent chooses when it starts. This lets only the job's own
# pods reach those. It limits no outgoing traffic, and does not apply to RDMA.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: grpo-pods
spec:
  podSelector:
    matchLabels: {kuberefit.dev/job: grpo}
    # The rendezvous has a policy of its own, which the operator makes.
    matchExpressions: [{key: kuberefit.dev/rendezvous, operator: DoesNotExist}]
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels: {kuberefit.dev/job: grpo}
    - from:  # Your engine's clients.
        - podSelector:
            matchLabels: {app: rollout}
      ports: [{port: 8000}]
    - from:  # Prometheus, for the sidecar's metrics. A kubelet's probes always pass.
        - namespaceSelector:
            matchLabels: {kubernetes.io/metadata.name: monitoring}
      ports: [{port: 7631}]

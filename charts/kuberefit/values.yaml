image:
  # The images are REGISTRY/kuberefit-operator:TAG and REGISTRY/kuberefit-agent:TAG.
  # None is published: build them from the Dockerfile.
  registry: localhost
  # The chart's appVersion if empty.
  tag: ""
  # Each as sha256:..., which then goes before the tag.
  digests: {operator: "", agent: ""}
  pullPolicy: IfNotPresent
  # Names of Secrets, which must exist in the operator's namespace and in each job's.
  pullSecrets: []

# The namespaces that may hold RefitJobs. If empty, all may, and the operator gets a ClusterRole.
namespaces: []

# Once installed, the CRD and the jobs stay: when this is turned off, and after an uninstall.
installCRD: true

# Turn it off where webhooks are forbidden, and write the sidecar into each pod by hand.
webhook: true

# The webhook's certificate. By default the operator makes and renews it.
certificate:
  # Have cert-manager issue it, from issuerRef or else from an authority of its own.
  certManager: false
  issuerRef: {}
  # Or your own: a Secret with tls.crt and tls.key, and its authority in PEM.
  secretName: ""
  caBundle: ""

# text or json, for the operator, each rendezvous and each agent.
logFormat: text

# Where the operator and each rendezvous run.
nodeSelector: {}
tolerations: []
affinity: {}
priorityClassName: ""
# On those pods.
podLabels: {}
podAnnotations: {}
# On the operator's Deployment and the objects that go with it.
commonLabels: {}
commonAnnotations: {}

operator:
  # One leads, and all serve the webhook.
  replicas: 2
  disruptionBudget: true
  # If empty, the replicas prefer different hosts and zones.
  topologySpreadConstraints: []
  # A private GKE cluster's control plane reaches only 443 and 10250.
  webhookPort: 9443
  # Whether it may get nodes, for their topology labels. If null, it may unless namespaces is set.
  readNodes: null
  # Admission policies hold it to the objects that it makes. They need Kubernetes 1.30.
  confine: true
  resources:
    requests: {cpu: 100m, memory: 256Mi}

rendezvous:
  resources:
    # Enough for 1T parameters, 256 trainer pods and 128 replicas. See docs/performance.md.
    requests: {cpu: 250m, memory: 256Mi}
  # NetworkPolicy peers that may reach a rendezvous, besides the operator and the job's pods.
  # Prometheus needs an entry, and pods with hostNetwork need their nodes:
  # [{ipBlock: {cidr: 10.0.0.0/16}}]
  allowFrom: []

agent:
  # A job's spec.agent.resources takes the place of these.
  resources:
    requests: {cpu: 100m, memory: 512Mi}
  # For RDMA, what the device plugin offers: {rdma/hca_shared_devices_a: 1}
  # A job's spec.trainer.agent.devices and spec.inference.agent.devices take their place.
  devices: {}
  # Lets the agent lock memory past the runtime's limit, as RDMA needs. The agent then runs as root
  # with that one capability, which only the privileged Pod Security profile allows.
  ipcLock: false
  # For example [{name: UCX_NET_DEVICES, value: "mlx5_0:1"}]
  env: []

monitoring:
  # These two need the Prometheus Operator's CRDs.
  podMonitor: false
  alerts: false
  # A ConfigMap that Grafana's dashboard sidecar picks up.
  dashboard: false
  # Put on all three, for Prometheus's selectors.
  labels: {}

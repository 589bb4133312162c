image:
  # The images are REGISTRY/kuberefit-operator:TAG and REGISTRY/kuberefit-agent:TAG.
  # None is published: build them from the Dockerfile.
  registry: localhost
  # The chart's appVersion if empty.
  tag: ""
  pullPolicy: IfNotPresent
  # Names of Secrets, which must exist in the operator's namespace and in each job's.
  pullSecrets: []

# The namespaces that may hold RefitJobs. If empty, all may, and the operator gets a ClusterRole.
namespaces: []

# The release that installs the CRD also removes it, and every RefitJob with it.
installCRD: true

# Turn it off where webhooks are forbidden, and write the sidecar into each pod by hand.
webhook: true

# text or json, for the operator, each rendezvous and each agent.
logFormat: text

# Where the operator and each rendezvous run.
nodeSelector: {}
tolerations: []
priorityClassName: ""

operator:
  resources:
    requests: {cpu: 100m, memory: 256Mi}

rendezvous:
  resources:
    requests: {cpu: 100m, memory: 128Mi}
  # NetworkPolicy peers that may reach a rendezvous, besides the operator and the job's pods.
  # Pods with hostNetwork need their nodes here: [{ipBlock: {cidr: 10.0.0.0/16}}]
  allowFrom: []

agent:
  # A job's spec.agent.resources takes the place of these.
  resources:
    requests: {cpu: 100m, memory: 512Mi}
  # For RDMA, what the device plugin offers: {rdma/hca_shared_devices_a: 1}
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

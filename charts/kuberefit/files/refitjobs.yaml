apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: refitjobs.kuberefit.dev
  annotations:
    # Deleting it would delete every job.
    helm.sh/resource-policy: keep
    argocd.argoproj.io/sync-options: Prune=false,Delete=false
spec:
  group: kuberefit.dev
  scope: Namespaced
  names:
    kind: RefitJob
    plural: refitjobs
    singular: refitjob
    shortNames: [refit]
    categories: [all]
  versions:
    - name: v1alpha1
      served: true
      storage: true
      subresources:
        status: {}
      additionalPrinterColumns:
        - {name: Ready, type: string, jsonPath: '.status.conditions[?(@.type=="Ready")].status'}
        - {name: State, type: string, jsonPath: '.status.conditions[?(@.type=="Ready")].reason'}
        - {name: Target, type: integer, jsonPath: .status.targetVersion}
        - {name: Current, type: integer, jsonPath: .status.currentVersion}
        - {name: Revision, type: integer, jsonPath: .status.currentRevision}
        - {name: Replicas, type: integer, jsonPath: .status.replicas}
        - {name: Updated, type: integer, jsonPath: .status.updatedReplicas}
        - {name: Age, type: date, jsonPath: .metadata.creationTimestamp}
        - {name: Release, type: string, priority: 1, jsonPath: .status.release}
        - {name: Transport, type: string, priority: 1, jsonPath: .status.lastRefit.transport}
        - {name: Seconds, type: number, priority: 1, jsonPath: .status.lastRefit.seconds}
        - {name: Pause, type: number, priority: 1, jsonPath: .status.lastRefit.pauseSeconds}
        - {name: Install, type: string, priority: 1, jsonPath: .status.lastRefit.installPath}
        - {name: Message, type: string, priority: 1, jsonPath: '.status.conditions[?(@.type=="Ready")].message'}
      schema:
        openAPIV3Schema:
          type: object
          description: >-
            A RefitJob moves each version that a trainer publishes into running inference engines.
            Pods in its namespace join it with the label kuberefit.dev/job.
          x-kubernetes-validations:
            - rule: "self.metadata.name.size() <= 57 && !self.metadata.name.contains('.')"
              message: the name may have at most 57 characters and no dot, because it names a Service
          properties:
            apiVersion: {type: string}
            kind: {type: string}
            metadata: {type: object}
            spec:
              type: object
              default: {}
              description: What the job should do. Every field is optional, except that a store needs a claimName or a url.
              properties:
                trainer:
                  type: object
                  description: The pods that publish weights.
                  properties:
                    selector:
                      type: object
                      description: >-
                        Selects the trainer pods, which alone may publish. If unset, all pods may that the
                        inference selector does not match. Their readiness waits for weights only if an
                        engine runs in them, or the inference selector matches them too.
                      x-kubernetes-validations: &selector-rules
                        - rule: >-
                            (has(self.matchLabels) && size(self.matchLabels) > 0) ||
                            (has(self.matchExpressions) && size(self.matchExpressions) > 0)
                          message: an empty selector would match every pod; leave it out instead
                      properties: &selector
                        matchLabels:
                          type: object
                          description: Labels that a pod must have.
                          maxProperties: 32
                          x-kubernetes-validations:
                            - rule: "self.all(key, key.matches('^([a-z0-9.-]+/)?[A-Za-z0-9][A-Za-z0-9_.-]*$'))"
                              message: every key must be a label name
                          additionalProperties: &label-value
                            type: string
                            maxLength: 63
                            pattern: '^([A-Za-z0-9]([A-Za-z0-9_.-]*[A-Za-z0-9])?)?$'
                        matchExpressions:
                          type: array
                          description: Requirements that a pod must meet.
                          maxItems: 32
                          items:
                            type: object
                            required: [key, operator]
                            x-kubernetes-validations:
                              - rule: "(self.operator in ['In', 'NotIn']) == (has(self.values) && size(self.values) > 0)"
                                message: In and NotIn need values; Exists and DoesNotExist take none
                            properties:
                              key:
                                type: string
                                description: The label's name.
                                maxLength: 317
                                pattern: &label-name '^([a-z0-9]([a-z0-9.-]*[a-z0-9])?/)?[A-Za-z0-9]([A-Za-z0-9_.-]{0,61}[A-Za-z0-9])?$'
                              operator:
                                type: string
                                description: How the label is tested.
                                enum: [In, NotIn, Exists, DoesNotExist]
                              values:
                                type: array
                                description: The values for In and NotIn.
                                maxItems: 64
                                items: *label-value
                    agent:
                      type: object
                      description: >-
                        The network of the trainer pods' sidecars. A change applies to pods created
                        after it.
                      properties: &role-agent
                        devices:
                          type: object
                          description: >-
                            How many of each device plugin's resource the sidecar gets, in place of the
                            chart's agent.devices. With {} it gets none.
                          maxProperties: 16
                          x-kubernetes-validations:
                            - rule: >-
                                self.all(key, key.matches('^([a-z0-9]+(-+[a-z0-9]+)*[.])*[a-z0-9]+(-+[a-z0-9]+)*/') &&
                                key.matches('^[^/]{1,244}/[A-Za-z0-9]([A-Za-z0-9_.-]{0,61}[A-Za-z0-9])?$') &&
                                !key.matches('^requests[.]|kubernetes[.]io/'))
                              message: every key must be an extended resource name, such as rdma/hca_shared_devices_a
                          additionalProperties:
                            type: integer
                            format: int32
                            minimum: 1
                        interface:
                          type: string
                          description: >-
                            The pod's network interface on which the agent serves weights, such as net1.
                            If unset, it is the one that leads to the rendezvous.
                          maxLength: 15
                          # It goes into the sidecar's arguments, where the kubelet would expand $(NAME).
                          pattern: '^[A-Za-z0-9_][A-Za-z0-9_.-]*$'
                inference:
                  type: object
                  default: {}
                  description: The pods that serve, and how they take a version.
                  properties:
                    selector:
                      type: object
                      description: >-
                        Selects the inference pods. It may overlap the trainer's. With no selectors, a
                        pod's role is that of the ranks that register in it. A pod's role is fixed when
                        the pod is created.
                      x-kubernetes-validations: *selector-rules
                      properties: *selector
                    agent:
                      type: object
                      description: >-
                        The network of the inference pods' sidecars. A pod of both roles, or of a job
                        with no selectors, takes each field from here if it is set, else from
                        trainer.agent. A change applies to pods created after it.
                      properties: *role-agent
                    engine:
                      type: string
                      description: >-
                        A stock vLLM or SGLang server installs by itself whatever this says. Name the engine
                        for TensorRT-LLM, or for a server that is started with the flags for manual
                        installs. Any other engine calls Receiver.update().
                      enum: [custom, vllm, sglang, trtllm]
                      default: custom
                    injectLibrary:
                      type: boolean
                      description: >-
                        Whether the webhook brings kuberefit into an inference pod's engine container, at
                        the sidecar's release, so that a stock image will do. It applies to pods created
                        after it is set, and from release 0.3.0.
                      default: true
                    mode:
                      type: string
                      description: >-
                        Where the engines' plugins keep a version until they install it. Staged keeps it
                        in the sidecar's host memory, Device on the GPU, and Direct keeps only patches.
                        With the last two, the engine's own container needs NIXL and the RDMA device, or
                        it uses sendrecv. An engine adopts the mode with its first version, so a change
                        applies to engines that start after it.
                      enum: [Staged, Device, Direct]
                      default: Staged
                    replicaLabel:
                      type: string
                      description: >-
                        For replicas that span pods. Pods with the same value of this label form one
                        replica. It applies to pods created after it is set.
                      maxLength: 317
                      pattern: *label-name
                    install:
                      type: string
                      description: >-
                        With Manual, the sidecar only stages each version, and the RL framework asks
                        the engine to install it.
                      enum: [Automatic, Manual]
                      default: Automatic
                    inFlight:
                      type: string
                      description: >-
                        What happens to running requests when the sidecar installs a version. Keep lets
                        them go on under the new weights and computes their KV cache again, Continue lets
                        them keep it, Wait lets them finish first, and Abort ends them.
                      enum: [Keep, Continue, Wait, Abort]
                      default: Keep
                    resetCache:
                      type: boolean
                      description: Whether the sidecar drops the engine's prefix cache in each install.
                      default: true
                    readinessGate:
                      type: boolean
                      description: >-
                        Whether an inference pod is Ready only while it holds a whole version that it
                        should serve. Turn it off where readiness must not wait for weights.
                      default: true
                    serveInitialWeights:
                      type: boolean
                      description: Whether an engine is Ready on its own weights until the first commit.
                      default: false
                    maxVersionLag:
                      type: integer
                      format: int64
                      description: >-
                        How many revisions a replica may be behind the target and still be Ready. With 0
                        it leaves its Service during each refit. No limit if unset.
                      minimum: 0
                    maxUnavailable:
                      x-kubernetes-int-or-string: true
                      description: How many replicas may pause at once, as a count or a percentage.
                      default: 100%
                      x-kubernetes-validations:
                        - rule: "type(self) == int ? self >= 1 && self <= 1000000 : self.matches('^([1-9][0-9]{0,5}|([1-9][0-9]?|100)%)$')"
                          message: must be a count from 1 to 1000000, or a percentage from 1% to 100%
                    labelPods:
                      type: boolean
                      description: >-
                        Whether pods carry what they serve of the default weight set, in the labels
                        kuberefit.dev/version and kuberefit.dev/revision.
                      default: false
                topology:
                  type: object
                  description: Where the pods are, so that one copy of a version enters each domain.
                  properties:
                    keys:
                      type: array
                      description: >-
                        The node labels that make the domains, widest first. If unset, they are
                        topology.kubernetes.io/zone and kubernetes.io/hostname. With [] there are none.
                      maxItems: 8
                      items:
                        type: string
                        maxLength: 317
                        pattern: *label-name
                release:
                  type: string
                  description: >-
                    The release of kuberefit for the rendezvous and new pods' sidecars, such as 0.3.0. If
                    unset, the job stays on the one that it runs, and a new job takes the operator's.
                  maxLength: 63
                  pattern: '^[0-9]+\.[0-9]+\.[0-9]+[A-Za-z0-9.-]*$'
                suspend:
                  type: boolean
                  description: Keeps every weight set's target where it is. The trainer can go on publishing.
                  default: false
                pinRevision:
                  type: integer
                  format: int64
                  description: >-
                    Makes this revision the default weight set's target, as in a rollback, and overrides
                    suspend. A pod or the store must still have it; kuberefit status lists those.
                  minimum: 1
                transport:
                  type: string
                  description: How weights travel between pods. With auto, the agents choose.
                  enum: [auto, nixl, sendrecv]
                  default: auto
                encrypt:
                  type: boolean
                  description: >-
                    Whether weights are encrypted where they travel over TCP. Turn it off only on a network
                    that you trust. All other traffic has TLS either way.
                  default: true
                timeoutSeconds:
                  type: integer
                  description: >-
                    The deadline for a replica to take a version, and for a trainer or a store that is
                    being stopped to finish with its last one.
                  minimum: 1
                  maximum: 86400
                  default: 300
                agent:
                  type: object
                  default: {}
                  description: The sidecar. A change applies to pods created after it.
                  properties:
                    image:
                      type: string
                      description: The agent's image. The chart sets the default.
                      pattern: '^\S+$'
                    resources:
                      type: object
                      description: >-
                        The sidecar's resources, in place of the chart's. A memory limit must leave room
                        for the shared volume.
                      properties: &resources
                        requests:
                          type: object
                          description: What the scheduler reserves.
                          additionalProperties: &quantity
                            # A string or any number, for which a CRD has no type. So its rules cannot
                            # see these either, and the chart's admission policy checks the rest.
                            x-kubernetes-preserve-unknown-fields: true
                            pattern: '^[0-9]+(\.[0-9]+)?([KMGTPE]i|[mkMGTPE]|e[0-9]+)?$'
                            minimum: 0
                        limits:
                          type: object
                          description: The most that it may use.
                          additionalProperties: *quantity
                    sharedMemory:
                      x-kubernetes-int-or-string: true
                      description: >-
                        The size limit of the Memory volume that holds snapshots and staged weights.
                        Only the pages in use take memory.
                      default: 64Gi
                      x-kubernetes-validations:
                        - rule: "type(self) == int ? self >= 1048576 : isQuantity(self) && quantity(self).compareTo(quantity('1Mi')) >= 0"
                          message: must be a size such as 64Gi or 64G, with no B, and at least 1Mi
                rendezvous:
                  type: object
                  description: The job's rendezvous. A change restarts it, while engines keep serving.
                  properties:
                    resources:
                      type: object
                      description: Its resources, in place of the chart's.
                      properties: *resources
                store:
                  type: object
                  description: >-
                    Runs a store, which keeps the job's versions on a volume or in a bucket, and serves
                    them when no pod has them. A change restarts it, while refits go on.
                  x-kubernetes-validations:
                    - rule: "has(self.claimName) || has(self.url)"
                      message: a store needs a claimName or a url
                  properties:
                    claimName:
                      type: string
                      description: >-
                        A PersistentVolumeClaim in the job's namespace, which you create and no other job
                        writes to. Deleting the job leaves it alone. With a url, it holds only the
                        store's working copy, in place of the node's disk.
                      maxLength: 253
                      pattern: &object-name '^[a-z0-9]([a-z0-9.-]*[a-z0-9])?$'
                    url:
                      type: string
                      description: >-
                        A place in a bucket: s3://BUCKET/PREFIX, gs://BUCKET/PREFIX or
                        az://CONTAINER/PREFIX. Deleting the job leaves it alone.
                      maxLength: 768
                      # It goes into the store's arguments, where the kubelet would expand $(NAME).
                      pattern: '^(s3|gs|az)://[A-Za-z0-9][A-Za-z0-9_.-]*(/[^@?#$\x00-\x1f]*)?$'
                    follow:
                      type: boolean
                      description: >-
                        Whether this job takes its versions from that claim or url, which another job
                        writes.
                    secretName:
                      type: string
                      description: >-
                        A Secret whose keys become variables of the store's container alone, such as
                        AWS_ACCESS_KEY_ID or AWS_ENDPOINT_URL.
                      maxLength: 253
                      pattern: *object-name
                    serviceAccountName:
                      type: string
                      description: The service account of the store's pod, for a cloud's workload identity.
                      maxLength: 253
                      pattern: *object-name
                    revisions:
                      type: integer
                      description: How many it keeps of each weight set, beside one that is pinned.
                      minimum: 1
                      maximum: 1000
                      default: 10
                    resources:
                      type: object
                      description: >-
                        Its resources, in place of the sidecar's. It needs 1 GiB of memory, and is faster
                        with room to cache the model. Its working copy counts as ephemeral-storage.
                      properties: *resources
            status:
              type: object
              description: >-
                What the operator last saw. It is written at the start and the end of a refit, and in
                between if something fails or is stuck. Outside weightSets it is about the default
                weight set.
              properties:
                observedGeneration:
                  type: integer
                  format: int64
                  description: The generation of the spec that this status answers.
                release:
                  type: string
                  description: The release of kuberefit that the job runs on.
                conditions: &conditions
                  type: array
                  description: >-
                    Connected (the rendezvous and every agent are up), Published (the trainer has
                    committed a version), Synced (every replica serves the target) and Ready, which sums
                    them up and stays true during an ordinary refit. Located (relays follow the
                    nodes' labels) and Stored (the store keeps the versions) do not count towards Ready.
                  x-kubernetes-list-type: map
                  x-kubernetes-list-map-keys: [type]
                  items:
                    type: object
                    required: [type, status, reason, message, lastTransitionTime]
                    properties:
                      type: {type: string, description: The condition's name.}
                      status: {type: string, enum: ["True", "False", Unknown], description: Whether it holds.}
                      reason: {type: string, description: "The cause, in one word."}
                      message: {type: string, description: "The cause, and the pod that it concerns."}
                      lastTransitionTime: {type: string, format: date-time, description: When its status last changed.}
                      observedGeneration: {type: integer, format: int64, description: The generation that it answers.}
                run: &run
                  type: string
                  description: The trainer run that the target belongs to.
                targetRevision: &targetRevision
                  type: integer
                  format: int64
                  description: >-
                    The commit that replicas should serve. Agents watch this field. Each commit gets a
                    greater revision, also when a restarted trainer repeats a version number.
                targetVersion: &targetVersion
                  type: integer
                  format: int64
                  description: The trainer's own number for the target.
                currentRevision: &currentRevision
                  type: integer
                  format: int64
                  description: The commit that every replica has reached.
                currentVersion: &currentVersion
                  type: integer
                  format: int64
                  description: The trainer's own number for currentRevision.
                trainerRanks: &trainerRanks
                  type: integer
                  description: The trainer ranks that are attached to the newest run.
                replicas: &replicas
                  type: integer
                  description: The replicas that have registered.
                readyReplicas: &readyReplicas
                  type: integer
                  description: The replicas that hold a whole version that they should serve.
                updatedReplicas: &updatedReplicas
                  type: integer
                  description: The replicas that serve the target.
                lastRefit: &lastRefit
                  type: object
                  description: The refit that brought every replica to currentRevision.
                  properties:
                    revision: {type: integer, format: int64, description: The commit that was installed.}
                    version: {type: integer, format: int64, description: The trainer's own number for it.}
                    transport: {type: string, description: The transports that carried it.}
                    seconds: {type: number, description: The time that the slowest replica took.}
                    pauseSeconds: {type: number, description: The longest pause of any replica.}
                    wireBytes: {type: integer, format: int64, description: The bytes that all replicas received.}
                    bytesPerSecond: {type: integer, format: int64, description: "The slowest replica's bytes, divided by its seconds."}
                    installPath: {type: string, description: "How the parameters were written: patch, whole or mixed."}
                    installReason: {type: string, description: Why most of what was written whole took no patch.}
                    completionTime: {type: string, format: date-time, description: When the last replica served it.}
                weightSets:
                  type: array
                  description: >-
                    The other weight sets, such as adapters and a draft. Each has a name, and the fields
                    above from conditions on, for its own versions and revisions. If the job does not use
                    the default set, its own Ready condition sums up theirs.
                  x-kubernetes-list-type: map
                  x-kubernetes-list-map-keys: [name]
                  items:
                    type: object
                    required: [name]
                    properties:
                      name: {type: string, description: The name that its Publisher has.}
                      conditions: *conditions
                      run: *run
                      targetRevision: *targetRevision
                      targetVersion: *targetVersion
                      currentRevision: *currentRevision
                      currentVersion: *currentVersion
                      trainerRanks: *trainerRanks
                      replicas: *replicas
                      readyReplicas: *readyReplicas
                      updatedReplicas: *updatedReplicas
                      lastRefit: *lastRefit

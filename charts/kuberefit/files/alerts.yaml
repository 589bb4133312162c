groups:
  - name: kuberefit
    rules:
      - alert: RefitJobFailing
        expr: >-
          kuberefit_job_condition{type="Ready", reason!~"WaitingForTrainer|WaitingForEngine|Refitting|AwaitingInstall|Suspended"} == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "RefitJob {{ $labels.namespace }}/{{ $labels.refitjob }} is not Ready: {{ $labels.reason }}."
          description: "Run kuberefit status {{ $labels.refitjob }} -n {{ $labels.namespace }}."
      - alert: RefitWeightSetFailing
        expr: >-
          kuberefit_job_weight_set_condition{type="Ready", reason!~"WaitingForTrainer|WaitingForEngine|Refitting|AwaitingInstall|Suspended"} == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "Weight set {{ $labels.weight_set }} of {{ $labels.namespace }}/{{ $labels.refitjob }} is not Ready: {{ $labels.reason }}."
      - alert: RefitJobHasNoReadyReplica
        expr: kuberefit_job_ready_replicas == 0 and kuberefit_job_replicas > 0 and kuberefit_job_current_revision > 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "No replica of {{ $labels.namespace }}/{{ $labels.refitjob }} holds a version that it should serve."
      - alert: RefitReplicaLagging
        expr: max by (namespace, refitjob, replica) (kuberefit_version_lag) > 2
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Replica {{ $labels.replica }} is {{ $value }} revisions behind its target."
      - alert: RefitsKeepFailing
        expr: sum by (namespace, refitjob, reason) (increase(kuberefit_failures_total[15m])) > 3
        labels: {severity: warning}
        annotations:
          summary: "Agents of {{ $labels.namespace }}/{{ $labels.refitjob }} keep failing with {{ $labels.reason }}."
      - alert: RefitTrainerWarning
        expr: kuberefit_trainer_warning == 1
        for: 1m
        labels: {severity: warning}
        annotations:
          summary: "The trainer of {{ $labels.namespace }}/{{ $labels.refitjob }} has {{ $labels.reason }} {{ $labels.tensor }}."
      - alert: RefitAgentDisconnected
        expr: kuberefit_agent_connected == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "The agent in pod {{ $labels.namespace }}/{{ $labels.pod }} cannot reach its rendezvous."
      - alert: RefitOperatorErrors
        expr: sum by (step) (increase(kuberefit_operator_errors_total[5m])) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "The operator keeps failing in its {{ $labels.step }} step. See its log."
      - alert: RefitOperatorDown
        expr: absent(kuberefit_operator_leader == 1)
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: No replica of the operator leads, so no new version is installed.
      - alert: RefitNamespaceRefused
        expr: kuberefit_operator_namespace_refused == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "The operator may not watch the namespace {{ $labels.namespace }}. Was it deleted?"

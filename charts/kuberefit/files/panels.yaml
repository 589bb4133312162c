# The dashboard's panels, two to a row. Each query is under its legend, and JOB selects the chosen job.
- title: Revisions
  unit: none
  queries:
    committed: max(kuberefit_committed_revision{JOB})
    target: max(kuberefit_job_target_revision{JOB})
    current: max(kuberefit_job_current_revision{JOB})
- title: Replicas by state
  unit: none
  queries:
    "{{state}}": sum by (state) (kuberefit_replicas{JOB})
    ready: sum(kuberefit_ready_replicas{JOB})
- title: Mean time of each stage
  unit: s
  queries:
    "{{stage}}": >-
      sum by (stage) (rate(kuberefit_stage_seconds_sum{JOB}[$__rate_interval]))
      / sum by (stage) (rate(kuberefit_stage_seconds_count{JOB}[$__rate_interval]))
- title: Engine pause
  unit: s
  queries:
    median: histogram_quantile(0.5, sum by (le) (rate(kuberefit_pause_seconds_bucket{JOB}[$__rate_interval])))
    99th percentile: histogram_quantile(0.99, sum by (le) (rate(kuberefit_pause_seconds_bucket{JOB}[$__rate_interval])))
- title: Bytes pulled
  unit: Bps
  queries:
    "from {{holder}} over {{transport}}": sum by (holder, transport) (rate(kuberefit_pulled_bytes_total{JOB}[$__rate_interval]))
- title: Revisions behind the target
  unit: none
  queries:
    "{{replica}}": topk(10, max by (replica) (kuberefit_version_lag{JOB}))
- title: Failures
  unit: none
  queries:
    "{{reason}}": sum by (reason) (increase(kuberefit_failures_total{JOB}[$__rate_interval]))
- title: Conditions that do not hold
  unit: none
  queries:
    "{{type}}: {{reason}}": 1 + (kuberefit_job_condition{JOB} == 0)

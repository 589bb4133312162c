# kubectl apply -k examples
resources:
  - refitjob.yaml
  - workloads/trainer.yaml
  - workloads/engine.yaml
configMapGenerator:
  - name: workloads
    files:
      - workloads/trainer.py
      - workloads/engine.py
    options: {disableNameSuffixHash: true}
images:
  # The workloads need only torch and kuberefit, so they borrow the agent's image.
  - name: workload
    newName: localhost/kuberefit-agent
    newTag: 0.1.0

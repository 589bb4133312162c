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
  # The Dockerfile's target `examples`, which has torch and kuberefit.
  - name: workload
    newName: localhost/kuberefit-examples
    newTag: 0.3.0

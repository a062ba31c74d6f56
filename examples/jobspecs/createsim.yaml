# A CPU-only job: 24 cores on one node. It sees no GPU, so it prints -1.
version: 1
resources:
  - type: node
    count: 1
    with:
      - type: slot
        count: 1
        label: task
        with:
          - type: core
            count: 24
tasks:
  - command: ["sh", "-c", "echo createsim: CUDA_VISIBLE_DEVICES=$CUDA_VISIBLE_DEVICES; sleep 60"]
    slot: task
    count:
      per_slot: 1
attributes:
  system:
    duration: 300
    job:
      name: createsim

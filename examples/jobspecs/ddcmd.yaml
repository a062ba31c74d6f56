# A GPU job: 20 cores and 4 GPUs on one node. On 44 cores it runs beside createsim.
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
            count: 20
          - type: gpu
            count: 4
tasks:
  - command: ["sh", "-c", "echo ddcmd: CUDA_VISIBLE_DEVICES=$CUDA_VISIBLE_DEVICES; sleep 60"]
    slot: task
    count:
      per_slot: 1
attributes:
  system:
    duration: 300
    job:
      name: ddcmd

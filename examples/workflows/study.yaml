# maestro run -y -fg -s 1 study.yaml
description:
  name: ensemble
  description: A set-up on CPUs feeds simulations with a GPU for each task.

batch:
  type: skerry
  launcher_args:
    setopt: {gpu-affinity: per-task}

study:
  - name: setup
    description: Builds one system.
    run:
      cmd: echo "a system at $(TEMPERATURE) K" > system.txt
      procs: 1
      cores per task: 8
      walltime: "00:10:00"

  - name: simulate
    description: Two tasks, each on a GPU of its own.
    run:
      cmd: |
        cp $(setup.workspace)/system.txt .
        $(LAUNCHER) sh -c 'echo "$(cat system.txt) on GPU $CUDA_VISIBLE_DEVICES"' > result.txt
      depends: [setup]
      nodes: 1
      procs: 2
      cores per task: 4
      gpus: 1
      walltime: "01:00:00"

global.parameters:
  TEMPERATURE:
    values: [300, 310]
    label: T.%%

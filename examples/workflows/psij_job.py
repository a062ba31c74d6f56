"""Two processes with a GPU each, through PSI/J."""

from pathlib import Path

from psij import Job, JobAttributes, JobExecutor, JobSpec, ResourceSpecV1

job = Job(
    JobSpec(
        executable="sh",
        arguments=["-c", "echo process $SKERRY_TASK_RANK has GPU $CUDA_VISIBLE_DEVICES"],
        stdout_path="gpus.txt",
        resources=ResourceSpecV1(process_count=2, cpu_cores_per_process=4, gpu_cores_per_process=1),
        attributes=JobAttributes(custom_attributes={"skerry.gpu_affinity": "per-task"}),
    )
)
JobExecutor.get_instance("skerry").submit(job)
print(job.wait().state)
print(Path("gpus.txt").read_text(), end="")

"""Dask workers with a GPU each, two to a job."""

import os

from distributed import Client

from skerry.api.adapters.dask import SkerryCluster

with SkerryCluster(cores=8, memory="8GB", gpus=2) as cluster, Client(cluster) as client:
    cluster.scale(jobs=1)
    client.wait_for_workers(2)
    for address, gpu in client.run(os.getenv, "CUDA_VISIBLE_DEVICES").items():
        print(f"{address} has GPU {gpu}")

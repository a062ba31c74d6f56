"""Dask workers with a GPU each, two to a job."""

import os

from distributed import Client

from skerry.api.adapters.dask import SkerryCluster

# Workers on other nodes would need an address that they can reach.
ON_THIS_MACHINE = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}

cluster = SkerryCluster(cores=8, memory="8GB", gpus=2, scheduler_options=ON_THIS_MACHINE)
with cluster, Client(cluster) as client:
    cluster.scale(jobs=1)
    client.wait_for_workers(2)
    for address, gpu in client.run(os.getenv, "CUDA_VISIBLE_DEVICES").items():
        print(f"{address} has GPU {gpu}")

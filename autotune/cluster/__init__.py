"""Measuring on the workers of a Dask cluster. Dask is imported only when one is connected to."""

from autotune.cluster.roster import Cluster, WorkerDevice, connect

__all__ = ["Cluster", "WorkerDevice", "connect"]

"""A fleet whose members are on other machines. Ray only starts them and carries their messages."""

from gpusearch.cluster.cluster import Cluster, open_cluster

__all__ = ["Cluster", "open_cluster"]

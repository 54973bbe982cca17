"""The name under which pickles of release 1 look for these classes."""

from stepscope.probes.envs.anomalies import Anomaly, AnomalyError

__all__ = ["Anomaly", "AnomalyError"]

"""Runs on a table of snapshots in time, which `MeasureDynamics` learns from."""

from mtt.runs._time._fitting import carry_out_in_time, planned_in_time
from mtt.runs._time._reading import read_courses
from mtt.runs._time._using import evaluated_in_time, predicted_in_time

__all__ = [
    "carry_out_in_time",
    "evaluated_in_time",
    "planned_in_time",
    "predicted_in_time",
    "read_courses",
]

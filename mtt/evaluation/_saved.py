"""The names under which this package's classes are pickled. They must never change."""

from mtt.evaluation._metrics import LazyMetrics, Scores
from mtt.evaluation._outcome import MeasurePair
from mtt.evaluation._report import Report
from mtt.saving import add_pickled

add_pickled("Report", Report)
add_pickled("LazyMetrics", LazyMetrics)
add_pickled("Scores", Scores)
add_pickled("MeasurePair", MeasurePair)

"""`MeasureDynamics`, and the methods that it blends."""

"""Trains the cost model that ships with the package, on measured schedules of random programs."""

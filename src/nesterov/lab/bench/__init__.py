"""Times optimizer steps against their peers. `nesterov bench` and the scripts in benchmarks/ share this code."""

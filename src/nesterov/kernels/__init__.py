"""Programs over one tensor, and the back ends that run them over many.

A program (`step.Step`) maps stored arrays to stored arrays. `plain` calls it on torch tensors. `graph` calls
it on placeholders and records the arithmetic, which `cpu` and `gpu` compile into one pass over memory.
"""

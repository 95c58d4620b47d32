"""From a rule to one pass over memory. docs/architecture.md follows the way.

`tracing` records a rule's arithmetic as `nodes`. `step` surrounds it with the `storage` formats, `graph` cuts it
into passes, and a back end runs each pass over many tensors: `cpu`, `gpu` or `plain`.
"""

from importlib.util import find_spec

# `make test-stacks` installs these libraries, in an environment of their own.
collect_ignore_glob = [] if find_spec("deepspeed") else ["*.py"]

"""`python -m nesterov.lab`, for where the `nesterov` script is not on the path."""

from nesterov.lab.cli import main

raise SystemExit(main())

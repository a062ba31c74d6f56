"""`python -m skerry.api.cli`: the `skerry` command, without its launcher."""

import sys

from skerry.api.cli import main

sys.exit(main())

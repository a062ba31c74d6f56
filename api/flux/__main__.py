"""`python -m skerry.api.flux`: the stand-in for `flux`."""

import sys

from skerry.api.flux import main

sys.exit(main())

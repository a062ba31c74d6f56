import sys

from skerry.api.cli import main

sys.exit(main())

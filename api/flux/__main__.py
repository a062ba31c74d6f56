import sys

from skerry.api.flux import main

sys.exit(main())

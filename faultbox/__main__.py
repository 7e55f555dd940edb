"""`python -m faultbox`."""

import sys

from faultbox.cli.main import main

sys.exit(main())

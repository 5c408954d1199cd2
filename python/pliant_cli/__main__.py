import sys

from pliant_cli import main

sys.exit(main())

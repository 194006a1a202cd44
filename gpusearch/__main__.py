import sys

from gpusearch.cli import main

sys.exit(main())

import sys

from jitloom.cli import main

sys.exit(main())

"""`scoehr compare` as a Ray job. It takes that command's arguments: see docs/cluster.md."""

import sys

from scoehr.cli import main

if __name__ == "__main__":
    sys.argv.insert(1, "compare")
    main()

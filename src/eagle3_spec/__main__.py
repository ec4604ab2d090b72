import sys

# `python -m` puts the working directory first on the path. If that is a checkpoint, its files could pass for modules.
if not sys.flags.safe_path:
    del sys.path[0]

from eagle3_spec.cli import main

raise SystemExit(main())

import os
import sys

# `python -m` puts the working directory first on the module path. If that directory is a checkpoint, its Python files
# would be imported in place of real modules.
if os.path.isdir(sys.path[0]) and os.path.samefile(sys.path[0], os.curdir):  # noqa: PTH112, PTH121
    del sys.path[0]

from eagle3_spec.cli import main

raise SystemExit(main())

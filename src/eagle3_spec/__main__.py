from eagle3_spec.cli import main

raise SystemExit(main())

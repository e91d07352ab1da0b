from recbole_kgil.cli import main

raise SystemExit(main())

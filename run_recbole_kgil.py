"""The same program as the installed `recbole-kgil` command."""

from recbole_kgil.cli import main

if __name__ == "__main__":
    raise SystemExit(main())

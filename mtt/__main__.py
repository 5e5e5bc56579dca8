"""`python -m mtt`."""

from mtt.cli import main

if __name__ == "__main__":
    raise SystemExit(main())

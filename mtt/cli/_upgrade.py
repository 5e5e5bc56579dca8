"""The command `mtt upgrade`."""

from pathlib import Path

from mtt.saving import upgrade_pickle


def upgrade(old: Path, /, *, out: Path) -> int:
    """Convert a pickle of mtt 0.1, so that this and later versions can load it.

    The pickle may hold models, estimators and results. Saved folders and runs need no upgrade.
    A pickle can run any code as it is read, so use this on your own files alone.

    Args:
        old: The pickle, which is left as it is.
        out: The new pickle, which must not exist yet.
    """
    upgrade_pickle(old, out)
    print(f"Wrote {out}.")
    return 0

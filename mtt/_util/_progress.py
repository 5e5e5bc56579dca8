"""Progress bars, which only a person who is watching gets."""

import sys
from typing import TYPE_CHECKING, Any

from mtt._util._processes import leads

if TYPE_CHECKING:
    from tqdm import tqdm


def progress_bar(is_wanted: bool, **options: Any) -> "tqdm":
    """Return a bar that is drawn in a terminal or a notebook, and never into a pipe or a file."""
    from tqdm import tqdm

    is_watched = sys.stderr.isatty() or type(sys.stderr).__module__.startswith("ipykernel")
    return tqdm(disable=not (is_wanted and is_watched and leads()), **options)

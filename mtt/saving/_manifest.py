"""The JSON file that says what a folder is. Replacing it, in one step, is what changes a folder."""

import json
from pathlib import Path
from typing import NamedTuple

from mtt._util import Json, read_json, write_text

Manifest = dict[str, Json]

TRAINING = "<training>/"  # in a checkpoint, the prefix of the arrays that only resuming needs


class Format(NamedTuple):
    """A kind of folder, with the file that holds its manifest and the version that mtt writes."""

    name: str
    version: int
    file: str
    kind: str  # as errors name it
    indent: int | None

    def is_in(self, folder: Path) -> bool:
        """Return whether the folder has such a manifest, whole or not."""
        return (folder / self.file).is_file()

    @property
    def opening(self) -> bytes:
        """The bytes with which `write` begins the manifest."""
        return f'{{\n"format": "{self.name}"'.encode()

    def headed(self, entries: Manifest) -> Manifest:
        """Return the entries, with the name and the version of the format in front."""
        return {"format": self.name, "format_version": self.version} | entries

    def write(self, folder: Path, entries: Manifest) -> None:
        """Replace the manifest, with a line or more for each entry."""
        lines = [
            f"{json.dumps(key)}: {json.dumps(value, indent=self.indent)}"
            for key, value in self.headed(entries).items()
        ]
        write_text(folder / self.file, "{\n" + ",\n".join(lines) + "\n}\n")

    def read(self, folder: Path) -> Manifest:
        """Read the manifest, which must be of this format, and no newer than this mtt."""
        if not folder.exists():
            raise FileNotFoundError(f"{folder} does not exist. Pass the folder of {self.kind}.")
        if not self.is_in(folder):
            cause = f"it has no {self.file}" if folder.is_dir() else "it is not a folder"
            raise ValueError(f"{folder} is not {self.kind}: {cause}.")
        manifest = read_json(folder / self.file)
        if not isinstance(manifest, dict) or manifest.get("format") != self.name:
            raise ValueError(f"{folder} is not {self.kind}: its {self.file} is another program's.")
        version = manifest.get("format_version")
        if not isinstance(version, int) or version < 1:
            raise ValueError(f"{folder / self.file} is damaged or was edited: it has no version.")
        if version > self.version:
            raise ValueError(
                f"{folder} has format version {version}, which is newer than this mtt's "
                f"{self.version}. Upgrade mtt."
            )
        return manifest


MODEL = Format("mtt", 4, "model.json", "a saved mtt model", indent=1)
RUN = Format("mtt-run", 4, "run.json", "a run of mtt fit", indent=None)

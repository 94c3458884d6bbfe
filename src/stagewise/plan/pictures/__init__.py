"""Draw schedules, plans and profiles. Each describes itself in one `Sheet`, which is drawn as text, SVG or HTML."""

import shutil
import sys
from abc import ABC, abstractmethod

from stagewise.errors import ConfigError
from stagewise.plan.pictures.drawing import drawing
from stagewise.plan.pictures.page import fragment, page
from stagewise.plan.pictures.sheet import Sheet
from stagewise.plan.pictures.terminal import text
from stagewise.plan.stored.files import PathLike, path_of, write

_NARROWEST, _USUAL, _WIDEST = 60, 100, 200  # columns


class Pictured(ABC):
    """The base of an object that can be printed, shown in a notebook and saved as a picture."""

    @abstractmethod
    def _sheet(self) -> Sheet:
        """Return what the pictures show."""

    @abstractmethod
    def to_json(self) -> str:
        """Return what `save` writes to a `.json` file."""

    def to_svg(self) -> str:
        """Draw the timeline and, for a plan or a profile, each rank's memory and modules.

        Returns:
            An SVG document that is legible on light and dark backgrounds.
        """
        return drawing(self._sheet())

    def to_html(self) -> str:
        """Make a page with the timeline and, for a plan or a profile, the memory, the stages and the reasons.

        Returns:
            An HTML document that needs no other file and has no scripts.
        """
        return page(self._sheet())

    def save(self, path: PathLike) -> None:
        """Write `to_json()`, `to_svg()` or `to_html()` to a file, which is replaced whole or not at all.

        Args:
            path: The file, whose suffix chooses the format: `.json`, `.svg` or `.html`. Missing folders are made.

        Raises:
            ConfigError: The suffix is none of those, the file cannot be written, or `to_json` refuses the object.
        """
        file = path_of(path)
        formats = {".json": self.to_json, ".svg": self.to_svg, ".html": self.to_html}
        if (suffix := file.suffix.lower()) not in formats:
            raise ConfigError(f"Cannot tell in which form to save {file}. End its name with .json, .svg or .html.")
        write(file, formats[suffix]())

    def __str__(self) -> str:
        """Draw the object as text that suits this terminal's width and encoding."""
        width = min(max(shutil.get_terminal_size((_USUAL, 0)).columns, _NARROWEST), _WIDEST)
        encoding = getattr(sys.stdout, "encoding", None) or "utf-8"
        return text(self._sheet(), width).encode(encoding, "backslashreplace").decode(encoding)

    def __repr__(self) -> str:
        """Draw the object as text of a fixed width, so that it is the same in every process of a job."""
        return text(self._sheet(), _USUAL)

    _repr_svg_ = to_svg

    def _repr_html_(self) -> str:
        return fragment(self._sheet())

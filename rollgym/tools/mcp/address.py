"""Where an MCP server is: a URL, or a command that starts it."""

from dataclasses import dataclass, field
from pathlib import Path
from urllib.parse import urlsplit

Pairs = tuple[tuple[str, str], ...]


@dataclass(frozen=True)
class Url:
    url: str = field(repr=False)
    headers: Pairs = field(repr=False)

    @property
    def label(self) -> str:
        """Its name in errors, which runs store. The rest of a URL may hold a key."""
        parts = urlsplit(self.url)
        return f"the MCP server at {parts.scheme}://{parts.netloc.rpartition('@')[2]}"


@dataclass(frozen=True)
class Command:
    words: tuple[str, ...] = field(repr=False)
    env: Pairs = field(repr=False)

    @property
    def label(self) -> str:
        """Its name in errors, which runs store. Other arguments may hold a key."""
        files = [Path(self.words[0]), *self.scripts]
        return f"the MCP server `{' '.join(dict.fromkeys(file.name for file in files))}`"

    @property
    def scripts(self) -> list[Path]:
        """The source files that it names."""
        paths = (Path(word) for word in self.words if word.endswith((".py", ".js", ".mjs", ".ts", ".sh")))
        return [path for path in paths if path.is_file()]


Address = Url | Command

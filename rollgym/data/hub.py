"""Task files on the Hugging Face Hub, at addresses such as `hf://datasets/OWNER/NAME@REVISION/PATH`."""

import glob
import re
from collections import Counter
from collections.abc import Iterable, Mapping
from os import PathLike
from pathlib import Path, PurePath, PurePosixPath
from typing import NamedTuple
from urllib.parse import unquote

from packaging.version import Version

from rollgym.data.paths import SUFFIXES, TASK_FILE, expand, is_shard, stem
from rollgym.errors import InputError, first_line

#: For each `HubAddress.branch`, the commit that it is read at.
Commits = Mapping[str, str]

#: As it stands in a `Path`, which makes one slash of two.
_SCHEME = "hf:/"
# huggingface_hub's syntax. A revision has no slash, unless it is one of the Hub's own two kinds.
_ADDRESS = re.compile(
    r"""datasets/(?P<repo>[^/@]+/[^/@]+)
    (?:@(?P<revision>refs/convert/[\w.-]+|refs/pr/\d+|[^/]+))?
    (?:/(?P<path>.*))?""",
    re.VERBOSE,
)
#: DuckDB's name for the Hub's Parquet copy of a data set.
_ALIASES = {"~parquet": "refs/convert/parquet"}
_WILDCARD = re.compile(r"[*?\[]")
_KNOWS_A_PARTIAL_CACHE = Version("1.33")
_LOG_IN = "give a token that can read it, in HF_TOKEN or with `hf auth login`"


class HubAddress(NamedTuple):
    #: As the user wrote it.
    text: str
    repo: str
    revision: str
    #: A file, a folder or a glob. Empty for the whole data set.
    path: str

    def __str__(self) -> str:
        return self.text

    @property
    def branch(self) -> str:
        """The data set and its revision, which a run reads at one commit."""
        return f"{self.repo}@{self.revision}"


def hub_address(place: str | PathLike[str]) -> HubAddress | None:
    """None for a path on this machine."""
    text = PurePath(place).as_posix()
    if not text.startswith(_SCHEME):
        return None
    rest = text.removeprefix(_SCHEME)
    parts = _ADDRESS.fullmatch(rest)
    revision = unquote(parts["revision"] or "main") if parts else ""
    if parts is None or ".." in f"{rest}/{revision}".split("/") or revision.startswith("/"):
        raise InputError(
            f"hf://{rest} is no address of a data set; write hf://datasets/OWNER/NAME/PATH, "
            "with @REVISION after the name for another one than main"
        )
    return HubAddress(f"hf://{rest}", parts["repo"], _ALIASES.get(revision, revision), parts["path"] or "")


class FoundFiles(NamedTuple):
    paths: list[Path]
    commits: dict[str, str]
    #: For each file from the Hub, the source of the rows that name none.
    sources: dict[Path, str]


def find_files(places: Iterable[Path | HubAddress], pinned: Commits) -> FoundFiles:
    """The files at some places. A path is a file already, and an address is downloaded into the Hub's cache.

    A branch is read at one commit: the `pinned` one, or else its latest.
    """
    paths: list[Path] = []
    commits: dict[str, str] = {}
    # A saved data set's shards are one source, which is named for their folder.
    names: dict[Path, PurePosixPath] = {}
    for place in places:
        if isinstance(place, Path):
            paths.append(place)
            continue
        snapshot = _download(place, commits.get(place.branch) or pinned.get(place.branch))
        commits[place.branch] = snapshot.name
        for file in _files_in(snapshot, place):
            whole = file.parent if is_shard(file) else file.with_name(stem(file))
            names[file] = PurePosixPath(place.repo, whole.relative_to(snapshot).as_posix())
            paths.append(file)
    return FoundFiles(paths, commits, _sources(names))


def _sources(names: Mapping[Path, PurePosixPath]) -> dict[Path, str]:
    """A file's name, as on disk. But the Hub is full of `test` and `0000`, which the user cannot rename."""
    uses = Counter(whole.name for whole in set(names.values()))
    return {
        file: str(whole) if uses[whole.name] > 1 or whole.name.isdecimal() else whole.name
        for file, whole in names.items()
    }


def _download(address: HubAddress, commit: str | None) -> Path:
    """The cache's folder for the commit, which is named for it. It holds at least the address's files."""
    from huggingface_hub import __version__, errors, is_offline_mode, snapshot_download

    is_one_file = PurePosixPath(address.path).suffix and not _WILDCARD.search(address.path)
    if is_offline_mode() and not is_one_file and Version(__version__) < _KNOWS_A_PARTIAL_CACHE:
        raise InputError(
            f"{address}: offline, huggingface_hub {__version__} cannot tell whether its cache holds all the "
            f"files; name each file, or upgrade it to {_KNOWS_A_PARTIAL_CACHE}"
        )
    allowed, ignored = _patterns(address.path)
    try:
        return Path(
            snapshot_download(
                address.repo,
                repo_type="dataset",
                revision=commit or address.revision,
                allow_patterns=allowed,
                ignore_patterns=ignored,
            )
        )
    except errors.GatedRepoError:
        cause = f"the data set is gated. Accept its terms on the Hub, and {_LOG_IN}"
    except errors.RepositoryNotFoundError:
        cause = f"the Hub has no data set {address.repo}. If it is private, {_LOG_IN}"
    except errors.RevisionNotFoundError:
        cause = f"the data set has no {f'commit {commit}' if commit else f'revision {address.revision}'}"
    except errors.LocalEntryNotFoundError as error:
        why = "HF_HUB_OFFLINE is set" if is_offline_mode() else first_line(error.__cause__ or error)
        cause = f"it is not in the cache, and cannot be downloaded: {why}"
    except Exception as error:  # of the library, or of whichever HTTP client its version has
        cause = f"cannot be downloaded: {first_line(error)}"
    raise InputError(f"{address}: {cause}")


def _patterns(path: str) -> tuple[list[str], list[str] | None]:
    """What to download and what to leave, as the library takes them: its `*` also matches a slash."""
    if "**" in path:
        return [path.replace("**/", "*")], None
    if _WILDCARD.search(path):
        return [path], ["*/" * (path.count("/") + 1) + "*"]
    endings = [*SUFFIXES, *(f"{suffix}.gz" for suffix in SUFFIXES), TASK_FILE]
    in_folder = (f"{path}/*{_in_any_case(ending)}".removeprefix("/") for ending in endings)
    return [*filter(None, [path]), *in_folder], None


def _in_any_case(text: str) -> str:
    return "".join(f"[{letter}{letter.upper()}]" if letter.isalpha() else letter for letter in text)


def _files_in(snapshot: Path, address: HubAddress) -> list[Path]:
    from huggingface_hub import is_offline_mode

    is_glob = _WILDCARD.search(address.path)
    if is_glob:
        matches = glob.glob(address.path, root_dir=snapshot, recursive=True)  # noqa: PTH207  (as `expand`)
        files = sorted(file for match in matches if (file := snapshot / match).is_file())
    elif (snapshot / address.path).exists():
        try:
            files = expand(snapshot / address.path)
        except InputError as error:
            root = address.text.removesuffix(address.path).rstrip("/")
            raise InputError(str(error).replace(str(snapshot), root)) from None
    else:
        files = []
    if not files:
        what = "no file that matches" if is_glob else "no such file, and no such folder of data files"
        hint = " in the cache, and HF_HUB_OFFLINE is set" if is_offline_mode() else ""
        raise InputError(f"{address}: commit {snapshot.name} has {what}{hint}")
    if any(file.name == TASK_FILE for file in files):
        raise InputError(
            f"{address} holds Harbor tasks, which cannot be played from the Hub's cache, where every file "
            f"is a link. Download them, and give --tasks the folder:\n  hf download {address.repo} "
            f"--repo-type dataset --revision {snapshot.name} --local-dir tasks"
        )
    return files

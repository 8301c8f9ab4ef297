"""A stand-in for the Hub's data sets, which answers the real huggingface_hub client."""

import hashlib
import re
import socket
from urllib.parse import unquote

import pytest
from aiohttp import web
from huggingface_hub import constants

from tests.support.serving import serve

_API = re.compile(r"/api/datasets/([^/]+/[^/]+)/(revision|tree)/([^/]+)")
_FILE = re.compile(r"/datasets/([^/]+/[^/]+)/(resolve)/([^/]+)/(.+)")


def _sha(content):
    return hashlib.sha1(content).hexdigest()


def _refusal(status, code):
    return web.json_response({"error": code}, status=status, headers={"X-Error-Code": code})


class FakeHub:
    TOKEN = "hf_standin"

    def __init__(self):
        #: By data set, each revision's commit. By commit, its files.
        self.refs, self.commits = {}, {}
        #: The data sets that need the token.
        self.gated, self.private = set(), set()
        self.downloads, self.lookups = [], []

    def push(self, repo, files, revision="main"):
        """Moves the revision to a new commit with these files, and returns that commit."""
        commit = _sha(repr((repo, files)).encode())
        self.commits[commit] = files
        self.refs.setdefault(repo, {}).update({revision: commit, commit: commit})
        return commit

    async def handle(self, request):
        path = request.rel_url.raw_path
        if not (match := _API.fullmatch(path) or _FILE.fullmatch(path)):
            return web.Response(status=404)
        repo, action, revision, *name = map(unquote, match.groups())
        has_token = request.headers.get("Authorization") == f"Bearer {self.TOKEN}"
        if repo not in self.refs or (repo in self.private and not has_token):
            return _refusal(401, "RepoNotFound")
        if (commit := self.refs[repo].get(revision)) is None:
            return _refusal(404, "RevisionNotFound")
        files = self.commits[commit]
        if action == "revision":
            self.lookups.append(revision)
            siblings = [{"rfilename": path} for path in files]
            return web.json_response({"id": repo, "sha": commit, "siblings": siblings})
        if action == "tree":
            entries = [{"path": path, "size": len(data), "oid": _sha(data)} for path, data in files.items()]
            return web.json_response([entry | {"type": "file"} for entry in entries])
        if repo in self.gated and not has_token:  # anyone may list a gated data set
            return _refusal(401, "GatedRepo")
        content = files[name[0]]
        if request.method == "GET":
            self.downloads.append(name[0])
        return web.Response(body=content, headers={"ETag": f'"{_sha(content)}"', "X-Repo-Commit": commit})


@pytest.fixture
def hub(monkeypatch, tmp_path):
    """Points the client at a stand-in, with an empty cache and no token. Any other host is an error."""
    resolve = socket.getaddrinfo

    def loopback_only(host, *more, **settings):
        assert host == "127.0.0.1", f"a request for {host}"
        return resolve(host, *more, **settings)

    monkeypatch.setattr(socket, "getaddrinfo", loopback_only)
    for name in ("HF_TOKEN", "HUGGING_FACE_HUB_TOKEN"):
        monkeypatch.delenv(name, raising=False)
    with serve(FakeHub()) as stand_in:
        stand_in.cache = tmp_path / "hub [cache]"
        settings = {
            "ENDPOINT": stand_in.url,
            "HUGGINGFACE_CO_URL_TEMPLATE": stand_in.url + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_CACHE": str(stand_in.cache),
            "HF_TOKEN_PATH": str(tmp_path / "token"),
            "HF_HUB_OFFLINE": False,
            "HF_HUB_DISABLE_TELEMETRY": True,
        }
        for name, value in settings.items():
            monkeypatch.setattr(constants, name, value)
        yield stand_in

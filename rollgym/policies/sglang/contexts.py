"""Checks and encodes only the ids that an episode has gained since its last request."""

from collections import OrderedDict
from collections.abc import Sequence

import msgspec

from rollgym.policies.policy import check_ids

# At about 14 bytes an id, under 1 GB. It matters only to a caller that never releases its keys.
_MOST_IDS = 64_000_000
# Below this, encoding afresh is as quick.
_FEWEST_IDS = 512


class EncodedContexts:
    """Keeps each episode's last ids, with their JSON. A key may be given any ids at any time."""

    def __init__(self) -> None:
        self._kept: OrderedDict[str, tuple[list[int], bytes]] = OrderedDict()
        self._count = 0

    def encode(self, key: str, ids: Sequence[int], limit: int) -> bytes:
        """The JSON of `ids`, once they are known to be below `limit`."""
        known, encoded = self._take(key)
        added = ids[len(known) :]
        known += added  # in place, since comparing two lists is several times as fast as copying one
        if not encoded or known != ids:
            known = list(ids)
            check_ids(known, limit)
            encoded = msgspec.json.encode(known)
        elif added:
            check_ids(added, limit)
            encoded = b"".join((memoryview(encoded)[:-1], b",", msgspec.json.encode(added)[1:]))
        if len(known) >= _FEWEST_IDS:
            self._keep(key, known, encoded)
        return encoded

    def release(self, key: str) -> None:
        self._take(key)

    def _take(self, key: str) -> tuple[list[int], bytes]:
        known, encoded = self._kept.pop(key, ([], b""))
        self._count -= len(known)
        return known, encoded

    def _keep(self, key: str, ids: list[int], encoded: bytes) -> None:
        self._kept[key] = ids, encoded
        self._count += len(ids)
        while self._count > _MOST_IDS:
            self._take(next(iter(self._kept)))

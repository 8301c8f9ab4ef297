"""The two tools: what an item is, and which items have a title like this."""

from collections.abc import Mapping

from rollgym.core.records import MarkedText, Markup
from rollgym.envs.recsys.catalog import Catalog
from rollgym.envs.recsys.sids import Delimiters
from rollgym.errors import InputError
from rollgym.retrieval.bm25 import Bm25

LOOKUP = "Shows the title of an item, given its semantic ID."
SEARCH = "Finds the items whose titles best match some words."
RESULT_TAGS = ("\n<result>\n", "</result>\n")
INSTRUCTIONS = (
    "While you think, you can write an item between <lookup> and </lookup> to see its title, or words "
    "between <search> and </search> to find items. The answer comes between <result> and </result>."
)
_SHOWN = 5
_TITLE_CHARACTERS = 200


class Titles:
    def __init__(self, titles: Mapping[str, str], catalog: Catalog) -> None:
        self._catalog = catalog
        self._titles = {item: title for item, title in titles.items() if catalog.sid_of(item)}
        if not self._titles:
            raise InputError("no item with a title is in the catalogue")
        self._items = list(self._titles)
        self._index = Bm25.of(self._titles.values())

    def lookup(self, text: str, delimiters: Delimiters) -> MarkedText:
        """The items whose SIDs stand in the text."""
        sids = list(dict.fromkeys(self._catalog.sid_format.find(text)))[:_SHOWN]
        return self._listing(
            [item for sid in sids for item in self._catalog.items_of(sid)][:_SHOWN], delimiters
        )

    def search(self, words: str, delimiters: Delimiters) -> MarkedText:
        return self._listing([self._items[at] for at, _ in self._index.rank([words], _SHOWN)[0]], delimiters)

    def _listing(self, items: list[str], delimiters: Delimiters) -> MarkedText:
        """SIDs come from the catalogue, so they may be tokens. Titles stay text."""
        spans: list[str | Markup] = []
        for item in items:
            title = self._titles.get(item, "(no title)")[:_TITLE_CHARACTERS]
            sid = self._catalog.sid_format.write(self._catalog.sid_of(item) or ())
            spans += [Markup(delimiters.around(sid)), f" {title}\n"]
        return MarkedText.of(tuple(spans or ["No such item.\n"]))

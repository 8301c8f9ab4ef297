"""The two tools: what an item is, and which items have a title like this."""

from collections.abc import Mapping

from rollgym.core.records import Markup, Spans
from rollgym.envs.recsys.catalog import Catalog
from rollgym.envs.recsys.sids import Delimiters
from rollgym.errors import InputError
from rollgym.tools.search.bm25 import Bm25

TAGS = ("lookup", "search")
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

    def answer(self, tag: str, body: str, delimiters: Delimiters) -> Spans:
        """SIDs come from the catalogue, so they may be tokens. Titles stay text."""
        catalog = self._catalog
        if tag == "search":
            items = [self._items[at] for at, _ in self._index.rank([body], _SHOWN)[0]]
        else:
            sids = list(dict.fromkeys(catalog.spelling.find(body)))[:_SHOWN]
            items = [item for sid in sids for item in catalog.items_of(sid)][:_SHOWN]
        spans: list[str | Markup] = []
        for item in items:
            title = self._titles.get(item, "(no title)")[:_TITLE_CHARACTERS]
            sid = catalog.spelling.write(catalog.sid_of(item) or ())
            spans += [Markup(delimiters.around(sid)), f" {title}\n"]
        return Markup("\n<result>\n"), *(spans or ["No such item.\n"]), Markup("</result>\n")

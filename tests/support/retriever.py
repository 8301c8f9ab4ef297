import asyncio

from aiohttp import web


class FakeRetriever:
    """Speaks /retrieve. `fault(request, number)` may return a response to send instead."""

    def __init__(self, *passages, fault=lambda request, number: None, delay=0, hit=None):
        self.passages, self.fault, self.delay = passages, fault, delay
        self.hit = hit or (lambda contents: {"document": {"id": "0", "contents": contents}, "score": 1.0})
        self.bodies, self.busy, self.most_busy = [], 0, 0

    async def handle(self, request):
        if request.path != "/retrieve":
            raise web.HTTPNotFound
        body = await request.json()
        self.bodies.append(body)
        number = len(self.bodies)
        self.busy += 1
        self.most_busy = max(self.most_busy, self.busy)
        await asyncio.sleep(self.delay)
        self.busy -= 1
        if (response := self.fault(request, number)) is not None:
            return response
        passages = self.passages or [f'"{query}"\nAll about {query}.' for query in body["queries"]]
        return web.json_response({"result": [list(map(self.hit, passages))]})

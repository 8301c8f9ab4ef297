"""Imported by the real server, to make it sample given ids."""


class Force:
    def __call__(self, logits, parameters):
        for row, given in zip(logits, parameters, strict=True):
            script = given["script"]
            row.fill_(float("-inf"))
            row[script[min(len(given["__req__"].output_ids), len(script) - 1)]] = 0
        return logits

"""A database for each episode, and a reward for the state that the model leaves it in.

`connect` reads the database once, `areset` copies it, and `aend` frees the copy.
A task's answer is a statement that makes the change. `--set database=FILE` takes a file of your own.
"""

import sqlite3
from contextlib import asynccontextmanager, closing
from dataclasses import dataclass
from pathlib import Path

from rollgym import InputError, Task, ToolEnv, ToolError, check_env, tool

SAMPLE = """
CREATE TABLE orders (id INTEGER PRIMARY KEY, item TEXT, status TEXT);
INSERT INTO orders VALUES (1, 'kettle', 'open'), (2, 'lamp', 'open'), (3, 'rug', 'sent');
"""
TASKS = [
    Task(id="1", prompt="Mark the lamp as sent.", answer="UPDATE orders SET status = 'sent' WHERE id = 2"),
    Task(id="2", prompt="Delete the orders that were sent.", answer="DELETE FROM orders WHERE id = 3"),
]


@dataclass
class OrderOptions:
    database: str | None = None
    max_rows: int = 20


class Orders(ToolEnv[OrderOptions, bytes]):
    grades_state = True
    db = None

    @tool(ordered=True)
    async def sql(self, statement: str) -> list:
        """Runs one SQLite statement, and shows the first rows. sqlite_master lists the tables."""
        try:
            rows = self.db.execute(statement).fetchmany(self.options.max_rows)
        except (sqlite3.Error, ValueError) as error:
            raise ToolError(str(error)) from None
        return [[cell.hex() if isinstance(cell, bytes) else cell for cell in row] for row in rows]

    tools = (sql,)

    @classmethod
    @asynccontextmanager
    async def connect(cls, options):
        if options.database and not Path(options.database).is_file():
            raise InputError(f"{options.database}: no such database")
        with closing(sqlite3.connect(options.database or ":memory:")) as db:
            if not options.database:
                db.executescript(SAMPLE)
            image = db.serialize()
        yield image[:18] + b"\1\1" + image[20:]  # a copy in memory cannot be in WAL mode

    async def areset(self, task, *, seed=None):
        self.db = copy_of(self.resources)
        confine(self.db)
        return await super().areset(task, seed=seed)

    async def grade(self, answer):
        self.db.set_progress_handler(None, 0)
        with closing(copy_of(self.resources)) as wanted:
            wanted.executescript(self.task.answer)
            return contents(self.db) == contents(wanted)

    async def aend(self):
        if self.db is not None:  # it also runs after an `areset` that raised
            self.db.close()

    def references(self, task):
        return [f"<sql>{task.answer}</sql>"]

    def junk(self, task):
        return super().junk(task) | {"a claim": "I have done it.", "a purge": "<sql>DROP TABLE orders</sql>"}


def copy_of(image):
    db = sqlite3.connect(":memory:", isolation_level=None, cached_statements=0)
    db.deserialize(image)
    return db


def confine(db):
    """No other file can be opened, and an endless query is interrupted, since it runs on the event loop."""
    denied = (sqlite3.SQLITE_ATTACH, sqlite3.SQLITE_PRAGMA, sqlite3.SQLITE_CREATE_VTABLE)
    db.set_authorizer(lambda action, *_: sqlite3.SQLITE_DENY if action in denied else sqlite3.SQLITE_OK)
    db.setlimit(sqlite3.SQLITE_LIMIT_LENGTH, 100_000)
    db.set_progress_handler(lambda: True, 1_000_000)


def contents(db):
    """Each table's rows, in any order."""
    db.text_factory = bytes  # the model may have stored text that is not UTF-8
    query = "SELECT printf('\"%w\"', name) FROM sqlite_master WHERE type = 'table'"
    tables = [name.decode() for [name] in db.execute(query)]
    return {table: sorted(db.execute(f"SELECT * FROM main.{table}"), key=repr) for table in tables}


if __name__ == "__main__":
    check_env(Orders, TASKS)
    with Orders() as env:
        env.reset(options={"task": TASKS[0]})
        print(env.step("<sql>SELECT * FROM orders</sql>")[0])
        env.step("<sql>UPDATE orders SET status = 'sent' WHERE item = 'lamp'</sql>")
        print("reward:", env.step("")[1])

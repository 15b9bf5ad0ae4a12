"""Cases in a SQLite file, read a few rows at a time: once to convert, and once to train."""

import io
import os
import sqlite3
from collections.abc import Iterator
from contextlib import closing

import numpy as np

import prep
import train
from pipelines.examples.balls import AFFINE, ball, options


def write_database(path: str, rows: int, shape: tuple[int, int, int] | None = None) -> None:
    with closing(sqlite3.connect(path)) as database, database:
        database.execute("CREATE TABLE IF NOT EXISTS scans (id INTEGER PRIMARY KEY, age, arrays)")
        for number in range(rows):
            arrays = io.BytesIO()
            np.savez(arrays, *ball(number, shape), AFFINE)
            row = (number, 20 + number % 60, arrays.getvalue())
            database.execute("INSERT OR REPLACE INTO scans VALUES (?, ?, ?)", row)


def read_cases(path: str, first: int = 0, stop: int = 2**62) -> Iterator[prep.ArrayCase]:
    with closing(sqlite3.connect(path)) as database:
        query = "SELECT id, age, arrays FROM scans WHERE id >= ? AND id < ?"
        cursor = database.execute(query, (first, stop))
        while chunk := cursor.fetchmany(8):
            for number, age, arrays in chunk:
                image, label, affine = np.load(io.BytesIO(arrays)).values()
                yield prep.ArrayCase(image, label, affine, {"age": age}, case=number)


def main() -> None:
    given = options(__doc__, steps=100)
    os.makedirs(given.output, exist_ok=True)
    path = f"{given.output}/scans.sqlite"
    write_database(path, 30)

    prep.convert(read_cases(path), f"{given.output}/data")

    # A function, so that the rows can be read again for each pass.
    train.train_on(
        lambda: read_cases(path, first=4),
        f"{given.output}/run",
        validation=read_cases(path, stop=4),
        steps=given.steps,
        patch=(12, 12, 12),
        filters=4,
    )


if __name__ == "__main__":
    main()

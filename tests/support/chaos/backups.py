"""Copying the whole store, and putting that copy back, behind the back of all who use it."""

import time
from concurrent.futures import ThreadPoolExecutor

import psycopg
from servers import BUCKET

# No server fails over or is restored faster.
_SECONDS_AWAY = 2.5
_SECONDS_FOR_REQUESTS_TO_END = 0.3


class TableBackup:
    """`closed` gives a context in which nobody else reaches the store."""

    def __init__(self, postgres, closed):
        self._closed = closed
        self._url = postgres.url.replace("+psycopg", "")

    def take(self):
        with psycopg.connect(self._url) as connection:
            connection.execute(
                "DROP TABLE IF EXISTS backup; CREATE TABLE backup AS TABLE lazaretto"
            )

    def restore(self):
        """Return the objects that are lost by that, by their keys."""
        with self._closed(), psycopg.connect(self._url) as connection:
            time.sleep(_SECONDS_AWAY)
            connection.execute("LOCK TABLE lazaretto")
            lost = connection.execute("TABLE lazaretto EXCEPT TABLE backup").fetchall()
            connection.execute("DELETE FROM lazaretto; INSERT INTO lazaretto TABLE backup")
        return {f"{folder}/{name}": data for folder, name, data in lost}


class BucketBackup:
    """As `TableBackup`. It cannot copy all at once, so it closes the store for that too."""

    def __init__(self, minio, prefix, closed):
        self._client = minio.client
        self._prefix = f"{prefix}/"
        self._closed = closed
        self._contents = {}
        self._backup = {}

    def _objects(self):
        pages = self._client.get_paginator("list_objects_v2").paginate(
            Bucket=BUCKET, Prefix=self._prefix
        )
        tags = {each["Key"]: each["ETag"] for page in pages for each in page.get("Contents", [])}
        unread = {tag: key for key, tag in tags.items() if tag not in self._contents}
        with ThreadPoolExecutor(4) as threads:
            self._contents.update(
                zip(unread, threads.map(self._read, unread.values()), strict=True)
            )
        return {key: self._contents[tag] for key, tag in tags.items()}

    def _read(self, key):
        return self._client.get_object(Bucket=BUCKET, Key=key)["Body"].read()

    def take(self):
        with self._closed():
            time.sleep(_SECONDS_FOR_REQUESTS_TO_END)
            self._backup = self._objects()

    def restore(self):
        """Return the objects that are lost by that, by their keys."""
        with self._closed():
            time.sleep(_SECONDS_AWAY)
            now = self._objects()
            for key in now.keys() - self._backup.keys():
                self._client.delete_object(Bucket=BUCKET, Key=key)
            for key, data in self._backup.items() - now.items():
                self._client.put_object(Bucket=BUCKET, Key=key, Body=data)
        lost = now.items() - self._backup.items()
        return {key.removeprefix(self._prefix): data for key, data in lost}

"""Create the bucket that LAZARETTO_STORE names, on a server of your own, unless it exists."""

import os
from contextlib import suppress
from urllib.parse import urlsplit

import boto3

client, bucket = boto3.client("s3"), urlsplit(os.environ["LAZARETTO_STORE"]).netloc
with suppress(client.exceptions.BucketAlreadyOwnedByYou, client.exceptions.BucketAlreadyExists):
    client.create_bucket(Bucket=bucket)
client.head_bucket(Bucket=bucket)
print(f"The bucket {bucket} is ready.")

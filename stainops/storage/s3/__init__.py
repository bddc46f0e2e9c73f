"""Amazon S3 and compatible stores.

`access` reads the endpoint and credentials from the environment, `connection` builds a botocore client from
them, and `client` makes the requests.
"""

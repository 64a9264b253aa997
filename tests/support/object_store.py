"""An S3 server on 127.0.0.1 that counts what it serves, and can be made to fail."""

import contextlib
import logging
import os
import threading
from dataclasses import dataclass, field
from functools import cached_property
from unittest import mock
from urllib.parse import unquote

BUCKET = "baselines"


@dataclass
class Exchange:
    method: str
    path: str
    sent: int
    signer: str


@dataclass
class Store:
    endpoint: str = ""
    log: list = field(default_factory=list)
    fault: object = None  # Given the method and the path, it may return a status to answer with, or "short".

    @property
    def env(self):
        return {
            "AWS_ENDPOINT_URL": self.endpoint,
            "FSSPEC_S3_ENDPOINT_URL": self.endpoint,
            "AWS_ACCESS_KEY_ID": "testing",
            "AWS_SECRET_ACCESS_KEY": "testing",
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
            "AWS_MAX_ATTEMPTS": "1",
            "AWS_CONFIG_FILE": os.devnull,
            "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
            "NO_PROXY": "127.0.0.1",
            "no_proxy": "127.0.0.1",
        }

    @cached_property
    def client(self):
        import boto3

        return boto3.client("s3", endpoint_url=self.endpoint)

    def keys(self, prefix):
        found = self.client.list_objects_v2(Bucket=BUCKET, Prefix=f"{prefix}/").get("Contents", [])
        return sorted(each["Key"].removeprefix(f"{prefix}/") for each in found)

    def read(self, key):
        return self.client.get_object(Bucket=BUCKET, Key=key)["Body"].read()

    def write(self, key, data):
        self.client.put_object(Bucket=BUCKET, Key=key, Body=data)

    def upload(self, folder, prefix):
        client = self.client
        for file in filter(os.path.isfile, folder.rglob("*")):
            key = f"{prefix}/{file.relative_to(folder).as_posix()}"
            client.put_object(Bucket=BUCKET, Key=key, Body=file.read_bytes())
        return url(prefix)

    def download(self, prefix, folder):
        client = self.client
        for key in self.keys(prefix):
            (folder / key).parent.mkdir(parents=True, exist_ok=True)
            (folder / key).write_bytes(client.get_object(Bucket=BUCKET, Key=f"{prefix}/{key}")["Body"].read())
        return folder

    @contextlib.contextmanager
    def watched(self, fault=None):
        self.log, self.fault = [], fault
        try:
            yield self.log
        finally:
            self.log, self.fault = [], None


def url(prefix):
    return f"s3://{BUCKET}/{prefix}"


def _watching(store, application):
    from werkzeug.wrappers import Request, Response

    @Request.application
    def serve(request):
        path = unquote(request.path)
        fault = store.fault and store.fault(request.method, path)
        if isinstance(fault, int):
            request.get_data()
            body = "<Error><Code>Broken</Code><Message>the test broke it</Message></Error>"
            response = Response(body, fault, mimetype="application/xml")
        else:
            response = Response.from_app(application, request.environ, buffered=True)
        if fault == "short":
            response.set_data(response.get_data()[:-1])
        sent = len(response.get_data()) + len(str(response.headers))
        store.log.append(Exchange(request.method, path, sent, request.headers.get("Authorization", "")))
        return response

    return serve


@contextlib.contextmanager
def running_store():
    """This process, and the commands that it starts, are pointed at the server."""
    from moto.server import DomainDispatcherApplication, create_backend_app
    from werkzeug.serving import make_server

    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    store = Store()
    application = DomainDispatcherApplication(create_backend_app)
    server = make_server("127.0.0.1", 0, _watching(store, application), threaded=True)
    store.endpoint = f"http://127.0.0.1:{server.server_port}"
    thread = threading.Thread(target=server.serve_forever, daemon=True)
    thread.start()
    try:
        with mock.patch.dict(os.environ, store.env), mock.patch.dict("fsspec.config.conf", clear=True):
            store.client.create_bucket(Bucket=BUCKET)
            yield store
    finally:
        server.shutdown()
        thread.join()

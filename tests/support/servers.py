"""Real PostgreSQL and S3 servers on loopback, with passwords, that a test can stop and start."""

import json
import os
import secrets
import shutil
import socket
import subprocess
import tempfile
from contextlib import ExitStack, suppress
from pathlib import Path

import boto3
import psycopg
from botocore.config import Config
from botocore.exceptions import BotoCoreError, ClientError

from support import REPOSITORY_ROOT, skip_or_fail, wait_until


def find_executable(name, *directories):
    path = os.pathsep.join([*map(str, directories), os.environ["PATH"]])
    if executable := shutil.which(name, path=path):
        return Path(executable)
    return skip_or_fail(f"{name} is not installed; see `make tools` and .ci/run")


def find_free_ports(count):
    with ExitStack() as stack:
        listeners = [
            stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)
        ]
        return [listener.getsockname()[1] for listener in listeners]


class ServerProcess:
    def __init__(self):
        self.directory = Path(tempfile.mkdtemp(prefix="oddmill-server-"))
        self.process = None

    def spawn_process(self, *command, **options):
        with (self.directory / "log").open("ab") as log:
            self.process = subprocess.Popen(
                list(map(str, command)), cwd=self.directory, stdout=log, stderr=log, **options
            )

    def stop(self):
        self.process.kill()
        self.process.wait()

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *_):
        self.stop()
        shutil.rmtree(self.directory, ignore_errors=True)


class PostgresServer(ServerProcess):
    def __init__(self, password=None):
        self.bin_directory = find_executable(
            "initdb", *sorted(Path("/usr/lib/postgresql").glob("*/bin"))
        ).parent
        super().__init__()
        [self.port] = find_free_ports(1)
        self.password = password or f"p@ss/{secrets.token_hex(8)}%"
        # PostgreSQL refuses to run as root.
        self.popen_options = {"user": "nobody"} if os.geteuid() == 0 else {}
        (self.directory / "password").write_text(self.password)
        if self.popen_options:
            shutil.chown(self.directory, "nobody")
        options = "-D data -U oddmill -A scram-sha-256 -E UTF8 --pwfile password --no-sync"
        self.spawn_process(self.bin_directory / "initdb", *options.split(), **self.popen_options)
        assert self.process.wait() == 0, (self.directory / "log").read_text()

    def start(self):
        options = f"-D data -h 127.0.0.1 -p {self.port} -F -c unix_socket_directories="
        self.spawn_process(self.bin_directory / "postgres", *options.split(), **self.popen_options)

    def stop(self):
        """Shut down immediately, without closing client connections."""
        self.process.send_signal(3)
        self.process.wait()

    def wait_until_ready(self):
        def is_answering():
            with suppress(psycopg.OperationalError):
                return self.execute_sql("SELECT 1")

        wait_until(is_answering)

    def execute_sql(self, statement, database="postgres"):
        address = f"host=127.0.0.1 port={self.port} user=oddmill dbname={database}"
        with psycopg.connect(address, password=self.password, autocommit=True) as connection:
            cursor = connection.execute(statement)
            return cursor.fetchall() if cursor.description else None

    def create_database(self, name):
        self.execute_sql(f"CREATE DATABASE {name}")
        return f"postgresql://oddmill:${{DB_PASSWORD}}@127.0.0.1:{self.port}/{name}"


class SeaweedServer(ServerProcess):
    def __init__(self):
        self.executable = find_executable("weed", REPOSITORY_ROOT / ".tools/bin")
        super().__init__()
        self.ports = find_free_ports(8)
        self.env = {
            "AWS_ENDPOINT_URL": f"http://127.0.0.1:{self.ports[6]}",
            "AWS_ACCESS_KEY_ID": "oddmill",
            "AWS_SECRET_ACCESS_KEY": secrets.token_hex(16),
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
        }
        keys = {"accessKey": "oddmill", "secretKey": self.env["AWS_SECRET_ACCESS_KEY"]}
        user = {"name": "oddmill", "credentials": [keys], "actions": ["Admin"]}
        (self.directory / "s3.json").write_text(json.dumps({"identities": [user]}))
        self.client = boto3.client(
            "s3",
            endpoint_url=self.env["AWS_ENDPOINT_URL"],
            aws_access_key_id=keys["accessKey"],
            aws_secret_access_key=keys["secretKey"],
            region_name="us-east-1",
            config=Config(retries={"total_max_attempts": 1}),
        )

    def start(self):
        parts = [
            f"-{part}.port{grpc}"
            for part in ("master", "volume", "filer", "s3")
            for grpc in ("", ".grpc")
        ]
        self.spawn_process(
            self.executable,
            *["server", "-dir=.", "-ip=127.0.0.1", "-ip.bind=127.0.0.1", "-master.telemetry=false"],
            *["-s3", "-s3.config=s3.json", "-s3.port.iceberg=0", "-master.peers=none"],
            *["-master.volumeSizeLimitMB=64", "-volume.max=200", "-volume.minFreeSpace=0"],
            *["-filer.localSocket=filer.sock", "-s3.localSocket=s3.sock"],
            *(f"{part}={port}" for part, port in zip(parts, self.ports, strict=True)),
        )

    def wait_until_ready(self):
        def is_storing():
            with suppress(BotoCoreError, ClientError):
                self.client.create_bucket(Bucket="team")
            with suppress(BotoCoreError, ClientError):
                return self.client.put_object(Bucket="team", Key="ready", Body=b"x" * 4096)

        wait_until(is_storing)

    def list_keys(self, prefix):
        pages = self.client.get_paginator("list_objects_v2").paginate(Bucket="team", Prefix=prefix)
        return [item["Key"] for page in pages for item in page.get("Contents", [])]

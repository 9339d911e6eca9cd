"""A project on shared services, as its team's computers see it."""

import shutil

from support import ProjectFixture


class TeamFixture:
    def __init__(self, postgres, s3, name, directory):
        self.postgres = postgres
        self.s3 = s3
        self.name = name
        self.directory = directory
        self.env = s3.env | {"DB_PASSWORD": postgres.password}
        url = postgres.create_database(name)
        self.services = {"ledger": url, "mlflow": url, "storage": f"s3://team/{name}"}

    def enable_prefect(self):
        self.services["prefect"] = self.postgres.create_database(f"{self.name}_prefect")
        return self

    def configure_services(self, fixture):
        fixture.update_settings(services=self.services)
        return fixture

    def create_replica(self, fixture, name, trains=False):
        """Copy only the settings and, if it `trains`, the contract and the source."""
        replica = ProjectFixture(self.directory / name)
        replica.root.mkdir()
        for file in ("oddmill.yaml", "contract.json")[: 1 + trains]:
            shutil.copy(fixture.root / file, replica.root)
        if trains:
            replica.source_directory.symlink_to(fixture.source_directory)
        return replica

    def execute_sql(self, statement, database=""):
        return self.postgres.execute_sql(statement, self.name + database)

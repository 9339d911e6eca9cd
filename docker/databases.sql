-- MLflow and Prefect each need a separate database for their migrations.
CREATE DATABASE mlflow;
CREATE DATABASE prefect;
REVOKE CONNECT ON DATABASE mlflow, prefect FROM PUBLIC;

\getenv password READER_PASSWORD
CREATE ROLE reader LOGIN PASSWORD :'password';
ALTER DEFAULT PRIVILEGES GRANT USAGE ON SCHEMAS TO reader;
ALTER DEFAULT PRIVILEGES GRANT SELECT ON TABLES TO reader;

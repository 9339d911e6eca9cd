#!/bin/sh
# Writes docker/.env, with new secrets, for Compose and for your own shell.
set -eu
[ $# = 2 ] || { echo "usage: $0 PROJECT_DIRECTORY DATA_DIRECTORY" >&2; exit 2; }
project=$(cd "$1" && pwd)
data=$(cd "$2" && pwd)
generate_secret() { od -An -N24 -tx1 /dev/urandom | tr -d ' \n'; }

umask 077
# The databases keep their first passwords, so an existing file is never replaced.
set -C
cat > "$(dirname "$0")/.env" <<END
ODDMILL_PROJECT='$project'
ODDMILL_DATA='$data'
ODDMILL_LEDGER=postgresql://oddmill@127.0.0.1:5432/oddmill
ODDMILL_MLFLOW=http://127.0.0.1:5000
ODDMILL_PREFECT=http://127.0.0.1:4200/api
ODDMILL_STORAGE=s3://oddmill
ODDMILL_DASK=
ODDMILL_TOKEN=$(generate_secret)
$(for name in DATABASE READER S3_USER S3 MLFLOW MLFLOW_FORMS PREFECT; do
    echo "ODDMILL_SECRET_$name=$(generate_secret)"
done)
# For your shell. Compose reads the names above, since exported variables would override these.
PGPASSWORD=\${ODDMILL_SECRET_DATABASE}
AWS_ENDPOINT_URL=http://127.0.0.1:8333
AWS_DEFAULT_REGION=us-east-1
AWS_ACCESS_KEY_ID=\${ODDMILL_SECRET_S3_USER}
AWS_SECRET_ACCESS_KEY=\${ODDMILL_SECRET_S3}
MLFLOW_TRACKING_USERNAME=oddmill
MLFLOW_TRACKING_PASSWORD=\${ODDMILL_SECRET_MLFLOW}
PREFECT_API_AUTH_STRING=oddmill:\${ODDMILL_SECRET_PREFECT}
END

name: aurora  # the registered model's name in MLflow
seed: 0
false_alarm_rate: 0.01  # the share of normal rows to flag; changing it retrains nothing
assume_clean: false  # true if the unlabelled rows are known to contain no anomalies

data:
  source: data/simulated-nights  # a file, a directory of files, or a SQLAlchemy URL; ${NAME} is read from the environment
  query:  # the SQL to run, for a database
  label:  # empty is unknown, `normal` is normal, and any other value is a known anomaly
  normal:  # the label of normal rows; by default 0 or false
  id: clip  # identifies each row in the output
  group:  # rows that share this value stay in one split
  time:  # the timestamp of each row
  missing: []  # codes for a missing value, such as [-200]
  decimal:  # point or comma, for a file in which it is ambiguous
  dates:  # day-first or month-first, for a file in which it is ambiguous
  encoding:  # for text that is neither UTF-8 nor UTF-16
  sheet:  # for a workbook with several tables

# Each column is a number, category, boolean or timestamp, or else `ignore`.
columns:
  clip: ignore  # id
  motion: number
  blobs: number
  active_sec: number
  brightness: number

validation:
  max_quarantined: 0.05  # the largest share of unreadable rows in a batch
  incident_rate: 0.1  # a batch is held for review if the champion flags a larger share

training:
  budget: 10  # approximate training seconds; more tries more candidates
  candidates: []  # to choose among these only, such as [knn, infonce+gmm]
  hide_types: false  # also evaluate each anomaly type with its labels left out

gate:
  margin: 0.02  # the loss of AUROC that still counts as no worse
  require_approval: false  # a second person must approve each promotion

retention:
  keep_versions:  # retire all but this many of the newest versions

window:
  batches:  # train on only this many of the newest batches
  days:  # or on only this many of the last days of data.time

predictions:
  inputs: values  # log each scored row's values, or only `digests` of them
  keep_days: 30

monitor:
  retrain: false  # retrain when the monitor raises an alert

# Submit from the checkout's root:
#   ray job submit --runtime-env jobs/runtime_env.yaml -- python train.py DATA --out MODEL
#
# Do not add `--working-dir .`: Ray would upload the whole checkout, and its copy outlives the job.
working_dir: jobs
py_modules: [distributed/scoehr]
# Only these two directories are read, and of their files with a suffix only those named here are sent.
# So even a table or a .env file that strays into them stays behind.
excludes:
  - "*.*"
  - "!."
  - __pycache__
  - "!*.py"
  - "!**/tuning/spaces/quick.yaml"
  - "!**/tuning/spaces/wide.yaml"
  - "!**/tuning/spaces/paper.yaml"
  - "!**/report/templates/*.html"
  - "!**/report/templates/*.css"
env_vars:
  RAY_USAGE_STATS_ENABLED: "0"
  RAY_TRAIN_ENABLE_STATE_TRACKING: "1" # lists training runs in the dashboard

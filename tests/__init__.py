"""Before any library reads its settings: none may send anything off this machine."""

import os

os.environ.update(
    WANDB_MODE="offline",
    WANDB_ERROR_REPORTING="false",
    MLFLOW_DISABLE_TELEMETRY="true",
    HF_HUB_DISABLE_TELEMETRY="1",
    DO_NOT_TRACK="true",
)

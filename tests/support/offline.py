"""Settings under which W&B, MLflow and Hugging Face's libraries reach nothing outside a folder."""

import os

os.environ.update(
    WANDB_MODE="offline",
    WANDB_ERROR_REPORTING="false",
    WANDB_SILENT="true",
    WANDB_CONSOLE="off",
    MLFLOW_DISABLE_TELEMETRY="true",
    DO_NOT_TRACK="true",
    HF_HUB_DISABLE_TELEMETRY="1",
)

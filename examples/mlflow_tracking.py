"""Log a run to MLflow, in a local SQLite file. It needs mlflow-skinny, SQLAlchemy and Alembic."""

import os
import sys
from pathlib import Path

# MLflow reads this as it is imported, and otherwise sends usage data.
os.environ["MLFLOW_DISABLE_TELEMETRY"] = "true"

import mlflow

import endorl

SETTINGS = {"steps": 4_096, "state": "all", "algo": "ppo", "eval_every": 2_048}


def log_metrics(metrics, agent):
    """Send each iteration's metrics to MLflow, and add one to endorl's own log."""
    extra_metrics = {"upright_value": agent.value([0.0, 0.0, 0.0, 0.0])}
    step = metrics.pop("step")
    mlflow.log_metrics(metrics | extra_metrics, step=step)
    return extra_metrics


if __name__ == "__main__":
    output_directory = Path(sys.argv[1] if len(sys.argv) > 1 else "runs/tracked")
    tracking_uri = f"sqlite:///{Path('mlflow.db').absolute().as_posix()}"
    mlflow.set_tracking_uri(tracking_uri)
    mlflow.set_experiment("endorl")
    with mlflow.start_run() as run:
        mlflow.log_params(SETTINGS)
        endorl.train("CartPole-v1", out=output_directory, callback=log_metrics, **SETTINGS)
        mlflow.log_artifacts(output_directory / "best", "best")

    for metric in mlflow.MlflowClient().get_metric_history(run.info.run_id, "eval_return"):
        print(f"Step {metric.step}: eval_return {metric.value:.1f}")
    print(f"View the run with: mlflow ui --backend-store-uri {tracking_uri}")

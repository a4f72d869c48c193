"""What the tests of the Hugging Face Trainer and its subclasses share."""

from lightning_hstats import read_run

SETTINGS = {
    "per_device_train_batch_size": 4,
    "num_train_epochs": 1,
    "optim": "sgd",
    "learning_rate": 0.01,
    "lr_scheduler_type": "constant",
    "train_sampling_strategy": "sequential",
    "save_strategy": "no",
    "use_cpu": True,
    "disable_tqdm": True,
    "report_to": [],
    "logging_steps": 1,
}


def logged(trainer, key):
    return [line[key] for line in trainer.state.log_history if key in line]


def assert_sound(directory, found=()):
    """Return a run that has finished, and in which no check has raised or found anything but what is `found`."""
    run = read_run(directory)
    assert (run.status, [each.check for each in run.findings]) == ("finished", list(found)), run.findings
    assert run.checks.passed
    assert not [why for why in run.checks.not_made.values() if "it raised" in why], run.checks.not_made
    return run

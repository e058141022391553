"""An Optuna study whose trials are queued jobs. Add `gpus=1` to give each a GPU."""

import headlet
import optuna


def train(rate: float) -> float:
    return (rate - 0.3) ** 2


with headlet.Executor(cpus=1, timeout="1h") as pool:
    study = optuna.create_study()
    study.optimize(
        lambda trial: pool.submit(train, trial.suggest_float("rate", 0, 1)).result(),
        n_trials=8,
        n_jobs=4,
        catch=headlet.CallFailed,
    )
print("best:", study.best_params["rate"], study.best_value)

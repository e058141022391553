"""An Optuna study whose trials are queued jobs. Add `gpus=1` to give each a GPU."""

import headlet
import optuna


def train(rate: float) -> float:
    return (rate - 0.3) ** 2


study = optuna.create_study()
# Not `study.optimize(n_jobs=4)`, whose threads would hold back Ctrl-C until their trials had ended.
with headlet.Executor(cpus=1, timeout="1h") as pool:
    for _ in range(2):
        trials = [study.ask() for _ in range(4)]
        futures = {pool.submit(train, trial.suggest_float("rate", 0, 1)): trial for trial in trials}
        for future, trial in futures.items():
            if future.exception():
                study.tell(trial, state=optuna.trial.TrialState.FAIL)
            else:
                study.tell(trial, future.result())
print("best:", study.best_params["rate"], study.best_value)

"""python train.py -m hydra/launcher=headlet lr=1,2,3"""

import hydra
from omegaconf import DictConfig


@hydra.main(config_path=".", config_name="config", version_base=None)
def train(config: DictConfig) -> float:
    loss: float = 1 / config.lr
    print(f"lr {config.lr} gives {loss:.2f}")
    return loss


if __name__ == "__main__":
    train()

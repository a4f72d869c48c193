"""Configure HStats from a YAML file with LightningCLI. Run this from the examples folder.

python lightning_cli.py fit --config lightning_cli.yaml
"""

import lightning as L
from hand_written_gpt import GPT, loaders
from lightning.pytorch.cli import LightningCLI


class Manual(L.LightningDataModule):
    def train_dataloader(self):
        return loaders()[0]

    def val_dataloader(self):
        return loaders()[1]


if __name__ == "__main__":
    LightningCLI(GPT, Manual)

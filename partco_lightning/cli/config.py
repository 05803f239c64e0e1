"""From flags, config files and a checkpoint to a Trainer, a host and a DataModule."""

import json
from pathlib import Path
from typing import Any

import torch
import yaml
from jsonargparse import ArgumentError
from lightning import Trainer
from lightning.pytorch.callbacks import Checkpoint, ProgressBar, TQDMProgressBar
from lightning.pytorch.cli import LightningArgumentParser, LightningCLI

from partco_lightning.cli import CONFIGS
from partco_lightning.data.datamodule import GCDDataModule
from partco_lightning.data.sources.benchmarks import BENCHMARKS, locate
from partco_lightning.errors import PartCoError, require_format
from partco_lightning.methods import SimGCD
from partco_lightning.methods.host import Host
from partco_lightning.methods.record import Record, read_checkpoint
from partco_lightning.parts.options import Options
from partco_lightning.runtime import has_bfloat16

FORMAT = 1
SAVED_CONFIG = "partco_config"
_MAX_CONFIG_BYTES = 1_000_000
_TRAINER_DEFAULTS = {
    "max_epochs": 200,
    "check_val_every_n_epoch": 10,
    "num_sanity_val_steps": 0,
    "logger": False,
    "enable_model_summary": False,
}
# What a checkpoint's own config does not restore: it may be on another machine by now.
_OF_THE_MACHINE = (
    *("accelerator", "strategy", "devices", "num_nodes", "default_root_dir", "profiler"),
    *("max_steps", "max_time", "download", "num_workers", "tokens_on_device", "part_features"),
)


class Setup(LightningCLI):
    """Parses the arguments of any command and builds its objects, without running them."""

    def __init__(self, command: str, args: list[str]) -> None:
        self.command = command
        super().__init__(
            Host,
            GCDDataModule,
            subclass_mode_model=True,
            save_config_callback=None,
            seed_everything_default=0,
            trainer_defaults=dict(_TRAINER_DEFAULTS),
            parser_kwargs={"prog": f"partco {command}", "exit_on_error": False},
            auto_configure_optimizers=False,
            load_from_checkpoint_support=False,
            args=_with_configs_found(args),
            run=False,
        )

    def add_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        add = parser.add_argument
        add("--out", type=str | None, help="Folder for the results. By default a new one in runs/.")
        add("--ckpt_path", type=str | None, help="A checkpoint. It restores the model's settings.")
        add("--format", type=int, default=FORMAT, help="Version of the config format.")
        if self.command == "parts":
            add("--png", type=bool, default=False, help="Also write the authors' PNG part maps.")
        python_only = {"read_batch", "patch_tokens", "token_dim"}
        parser.add_class_arguments(Options, "partco", instantiate=False, skip=python_only)
        parser.set_defaults({"model": {"class_path": f"{SimGCD.__module__}.SimGCD"}})

    def parse_arguments(self, parser: LightningArgumentParser, args: Any) -> None:
        config = _parse(parser, args)
        require_format("The config", config.format, FORMAT)
        config.out = config.out or config.trainer.default_root_dir
        if config.ckpt_path == "last":
            last = Path(config.out or ".") / "last.ckpt"
            config.ckpt_path = str(last) if last.exists() or self.command != "fit" else None
        if config.ckpt_path is not None:
            path, out = Path(config.ckpt_path).expanduser(), config.out
            checkpoint, record = read_checkpoint(path)
            before = self._saved_settings(checkpoint, config)
            after = {
                "model": _saved_model(checkpoint, record),
                "data.image_size": record.image_size,
            }
            estimator = config.model.init_args.estimator
            config = _parse(parser, [_inline(before), *args, _inline(after)])
            if self.command == "estimate-k":  # the one model setting that is the user's to choose
                config.model.init_args.estimator = estimator
            config.ckpt_path, config.out = str(path), out
        elif self.command in ("validate", "test", "predict"):
            raise PartCoError(
                f"{self.command} needs a trained model. Give --ckpt_path RUN/last.ckpt."
            )
        if config.trainer.precision is None:
            config.trainer.precision = _best_precision(config.trainer.accelerator)
        if self.command in ("parts", "estimate-k"):
            config.trainer.devices = 1
            config.trainer.num_nodes, config.trainer.strategy = 1, "auto"
        self.config = config

    def instantiate_trainer(self, **kwargs: Any) -> Trainer:
        """Without Lightning's default checkpoints, and with a bar that also shows in a log."""
        given = self.config_init.trainer
        own = given.callbacks if isinstance(given.callbacks, list) else [given.callbacks]
        if not any(isinstance(callback, Checkpoint) for callback in own):
            kwargs["enable_checkpointing"] = False
        if given.enable_progress_bar is not False and not any(
            isinstance(c, ProgressBar) for c in own
        ):
            self.trainer_defaults["callbacks"] = [TQDMProgressBar()]
        return super().instantiate_trainer(**kwargs)

    def resolved(self) -> str:
        """The config as YAML that `--config` reads back to repeat the run, from any folder."""
        config = yaml.safe_load(self.parser.dump(self.config, skip_unset=False))
        for key in ("out", "ckpt_path", "png"):
            config.pop(key, None)
        config["trainer"]["default_root_dir"] = None
        data, model = config["data"], config["model"]["init_args"]
        paths = [
            (data, key) for key in ("root", "cache_dir", "labels", "part_maps", "part_backbone")
        ]
        for section, key in (*paths, (model, "backbone"), (model, "init_from")):
            if section[key] is not None and Path(section[key]).expanduser().exists():
                section[key] = str(Path(section[key]).expanduser().absolute())
        return yaml.safe_dump(config, sort_keys=False, allow_unicode=True)

    def _saved_settings(self, checkpoint: dict[str, Any], given: Any) -> dict[str, Any]:
        """The run's own settings as defaults. Only plain values: a class path would run code."""
        saved = yaml.safe_load(checkpoint.get(SAVED_CONFIG, "{}"))
        sections = ("data", "partco", "trainer") if self.command == "fit" else ("data", "partco")
        settings = {
            f"{section}.{key}": value
            for section in sections
            for key, value in saved.get(section, {}).items()
            if isinstance(value, str | int | float) and key not in _OF_THE_MACHINE
        }
        if not Path(settings.get("data.cache_dir", ".")).is_dir():  # type: ignore[arg-type]
            del settings["data.cache_dir"]
        if self.command == "predict" and given.data.root is not None:
            settings.pop("data.labels", None)
            dataset = settings.get("data.dataset")
            if dataset not in BENCHMARKS or not locate(str(dataset), Path(given.data.root)):
                settings["data.dataset"] = "folder"
        return {"seed_everything": saved.get("seed_everything", 0), **settings}


def _saved_model(checkpoint: dict[str, Any], record: Record) -> dict[str, Any]:
    settings = {k: v for k, v in checkpoint["hyper_parameters"].items() if not k.startswith("_")}
    return {"class_path": record.host, "init_args": settings}


def _inline(settings: dict[str, Any]) -> str:
    return f"--config={json.dumps(settings, ensure_ascii=False)}"


def _parse(parser: LightningArgumentParser, args: list[str]) -> Any:
    try:
        return parser.parse_args(args)
    except ArgumentError as error:
        raise PartCoError(
            f"{str(error).strip()}\nCheck its spelling and value against `{parser.prog} --help`."
        ) from error


def _with_configs_found(args: list[str]) -> list[str]:
    """Replace the name of each config by its path: the file if there is one, or the bundled one."""
    split = [
        part
        for arg in args
        for part in (arg.split("=", 1) if arg.startswith("--config=") else [arg])
    ]
    return [
        str(_find_config(arg)) if before in ("--config", "-c") and arg[:1] != "{" else arg
        for before, arg in zip(["", *split], split, strict=False)
    ]


def _find_config(name: str) -> Path:
    path = Path(name).expanduser()
    if not path.is_file():
        path = CONFIGS / f"{name.removesuffix('.yaml')}.yaml"
    if not path.is_file():
        bundled = ", ".join(sorted(found.name for found in CONFIGS.glob("*.yaml")))
        raise PartCoError(f"The config {name} is neither a file nor one of ours: {bundled}.")
    if path.stat().st_size > _MAX_CONFIG_BYTES:
        raise PartCoError(f"{path} is over the limit of 1 MB for a config. Give the YAML file.")
    return path


def _best_precision(accelerator: object) -> str:
    if accelerator != "cpu" and torch.cuda.is_available():
        return "bf16-mixed" if has_bfloat16("cuda") else "16-mixed"
    return "bf16-mixed" if has_bfloat16("cpu") else "32-true"

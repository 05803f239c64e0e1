"""From flags, config files and a checkpoint to a Trainer, a host and a DataModule."""

import difflib
import json
from pathlib import Path
from typing import Any

import torch
import yaml
from jsonargparse import ArgumentError, Namespace
from lightning import Trainer
from lightning.pytorch.callbacks import Checkpoint, ProgressBar
from lightning.pytorch.cli import LightningArgumentParser, LightningCLI
from lightning.pytorch.utilities.exceptions import MisconfigurationException

from partco_lightning.checkpoint import checkpoint_file, read_checkpoint
from partco_lightning.data.datamodule import GCDDataModule
from partco_lightning.errors import PartCoError, require_format, require_range, say, warn
from partco_lightning.hardware import best_precision
from partco_lightning.methods import Host, SimGCD
from partco_lightning.methods.building import DEFINED_HOSTS, name_of
from partco_lightning.methods.loading import saved_host
from partco_lightning.parts.options import PYTHON_ONLY, Options
from partco_lightning.results.folder import GIVEN_FOLDER
from partco_lightning.training import settings
from partco_lightning.training.schedule import ProgressWithTimeLeft

_HARDWARE = ("accelerator", "devices", "strategy", "num_nodes")
_TOOLS = ("logger", "callbacks", "profiler", "plugins")
_SHAPE_BATCHES = ("batch_size", "first_view", "cached_views")


class CommandLine(LightningCLI):
    """Parses the arguments of any command and builds its objects, without running them.

    Attributes:
        checkpoint: The one that the arguments name.
        saved: Its content.
        chose_precision: Whether the number format was left to the hardware.
    """

    def __init__(self, command: str, args: list[str]) -> None:
        self.command, self._args = command, args
        self.checkpoint: Path | None = None
        self.saved: dict[str, Any] | None = None
        super().__init__(
            Host,
            GCDDataModule,
            subclass_mode_model=True,
            save_config_callback=None,
            seed_everything_default=0,
            trainer_defaults=dict(settings.TRAINER_DEFAULTS),
            parser_kwargs={"prog": f"partco {command}", "exit_on_error": False},
            auto_configure_optimizers=False,
            load_from_checkpoint_support=False,
            args=args,
            run=False,
        )

    def add_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        add = parser.add_argument
        add("--out", type=str | None, help="Folder for the results. By default a new one in runs/.")
        add("--ckpt_path", type=str | None, help="A checkpoint, or its run. It restores settings.")
        add("--format", type=int, default=settings.FORMAT, help="Version of the config format.")
        add("--stop_epoch", type=int | None, help="Stop after so many of the max_epochs.")
        if self.command == "parts":
            add("--png", type=bool, default=False, help="Also write the authors' PNG part maps.")
        parser.add_class_arguments(Options, "partco", instantiate=False, skip=set(PYTHON_ONLY))

    def parse_arguments(self, parser: LightningArgumentParser, args: Any) -> None:
        config = _parse(parser, args)
        require_format("The config", config.format, settings.FORMAT)
        out = config.out or config.trainer.default_root_dir
        self.checkpoint = self._find_checkpoint(config.ckpt_path, out)
        if self.checkpoint is not None:
            self.saved, record = read_checkpoint(self.checkpoint)
            defaults = self._restored(self.saved, config.data.root)
            config = _parse(parser, [f"--config={json.dumps(defaults, ensure_ascii=False)}", *args])
            config.data.image_size = record.image_size
            if settings.saved_config(self.saved):
                _keep_use_of_parts(settings.saved_settings(self.saved), config)
            if self.command == "fit":
                _warn_of_lost_tools(self.saved, config.trainer)
                _warn_of_changed_training(defaults, config)
        config.out = out
        if not isinstance(config.seed_everything, bool):
            require_range("seed_everything", config.seed_everything, 0, settings.MOST_SEED)
        if config.stop_epoch is not None:
            require_range("stop_epoch", config.stop_epoch, 1)
        trainer = config.trainer
        if trainer.check_val_every_n_epoch is None and isinstance(
            trainer.val_check_interval, float
        ):
            trainer.check_val_every_n_epoch = 1  # Lightning needs it for a share of an epoch
        Options(**config.partco.as_dict())  # checks them before any long work
        self.chose_precision = config.trainer.precision is None
        if self.chose_precision:
            on_gpu = config.trainer.accelerator != "cpu" and torch.cuda.is_available()
            config.trainer.precision = best_precision("cuda" if on_gpu else "cpu")
        if self.command in ("parts", "estimate-k"):
            config.trainer.devices = 1
            config.trainer.num_nodes, config.trainer.strategy = 1, "auto"
        self.config = config

    def instantiate_classes(self) -> None:
        """A checkpoint's host is built without the parser, which imports what its values name."""
        try:
            super().instantiate_classes()
        except ValueError as error:
            raise _ours_behind(error) or error from None
        if self.saved is not None:
            given, self.model = self.model, saved_host(self.saved, type(self.model))
            if self.command == "estimate-k":  # the one model setting that is the user's to choose
                self.model.settings.estimator = given.settings.estimator

    def instantiate_trainer(self, **kwargs: Any) -> Trainer:
        """Without Lightning's default checkpoints, and with a bar that also shows in a log."""
        given = self.config_init.trainer
        own = given.callbacks if isinstance(given.callbacks, list) else [given.callbacks]
        if not any(isinstance(callback, Checkpoint) for callback in own):
            kwargs["enable_checkpointing"] = False
        has_own_bar = any(isinstance(callback, ProgressBar) for callback in own)
        if given.enable_progress_bar is not False and not has_own_bar:
            self.trainer_defaults["callbacks"] = [ProgressWithTimeLeft()]
        try:
            return super().instantiate_trainer(**kwargs)
        except (
            MisconfigurationException,
            ValueError,
            TypeError,
            RuntimeError,
            ImportError,
        ) as error:
            raise PartCoError(
                self._complaint_about_trainer(" ".join(str(error).split()))
            ) from error

    def resolved(self) -> settings.Config:
        """The config that `--config` reads back to repeat the run, from any folder."""
        config = yaml.safe_load(self.parser.dump(self.config, skip_unset=False))
        for key in ("out", "ckpt_path", "png"):
            config.pop(key, None)
        config["trainer"]["default_root_dir"] = None
        if self.saved is not None:
            config["model"] = settings.model_section(self.model)
        return settings.from_any_folder(config)

    def trainer_in(self, folder: Path) -> Trainer:
        """A Trainer whose loggers, profiler and callbacks write into the run, unless told where."""
        config = self.config.clone()
        config.trainer.default_root_dir = str(folder)
        loggers = config.trainer.logger
        for logger in loggers if isinstance(loggers, list) else [loggers]:
            arguments = getattr(logger, "init_args", {})
            if "save_dir" in arguments and arguments["save_dir"] in (None, "."):
                arguments["save_dir"] = str(folder)
        trainer_alone = LightningArgumentParser()
        trainer_alone.add_lightning_class_args(Trainer, "trainer")
        self.config_init = trainer_alone.instantiate(Namespace(trainer=config.trainer))
        return self.instantiate_trainer()

    def _find_checkpoint(self, given: str | None, out: str | None) -> Path | None:
        if given == "last":
            last = Path(out or ".").expanduser() / "last.ckpt"
            return last if last.exists() or self.command != "fit" else None
        if given is None and self.command in ("validate", "test", "predict"):
            raise PartCoError(f"{self.command} needs a trained model. Give --ckpt_path RUN.")
        return None if given is None else checkpoint_file(given)

    def _restored(self, checkpoint: dict[str, Any], root: str | None) -> settings.Config:
        """The run's own settings, as defaults."""
        saved = settings.saved_settings(checkpoint)
        if self.command != "fit":
            del saved["trainer"]
        for key in ("labels", "boxes"):  # the run's own files move with it
            file = Path(saved["data"].get(key, ""))
            if file.parent.name == GIVEN_FOLDER and self.checkpoint is not None:
                moved = self.checkpoint.parent / GIVEN_FOLDER / file.name
                saved["data"][key] = str(moved if moved.is_file() else file)
        if self.command == "predict" and root is not None:
            saved["data"] = settings.for_other_images(saved["data"], root)
        return {key: value for key, value in saved.items() if value != {}}

    def _complaint_about_trainer(self, complaint: str) -> str:
        """Lightning names its arguments, and a user knows the flags that they typed."""
        flags = [arg.partition("=")[0] for arg in self._args]
        names = [flag.removeprefix("--trainer.") for flag in flags if flag.startswith("--trainer.")]
        names = [name for name in dict.fromkeys(names) if name in self.config.trainer]
        suspects = [name for name in names if name in complaint]
        suspects = suspects or [name for name in names if name in _HARDWARE] or names
        typed = [f"--trainer.{name} {self.config.trainer[name]}" for name in suspects]
        return (
            f"Cannot run with {' '.join(typed) or 'the trainer section of the config'}: {complaint}"
        )


def _ours_behind(error: BaseException | None) -> PartCoError | None:
    """The parser wraps what a host's constructor raises."""
    while error is not None and not isinstance(error, PartCoError):
        error = error.__cause__ or error.__context__
    return error


def _keep_use_of_parts(saved: settings.Config, config: Namespace) -> None:
    """A model is built for its zoom and its parts, and of the recipes the anchor has no head."""
    zoom = saved["data"].get("zoom", "none")
    recipe = saved["partco"].get("recipe", "release")
    num_parts = saved["partco"].get("num_parts", "auto")
    kept = {}
    if config.partco.num_parts != num_parts and saved["partco"].get("weight", 1):
        kept["partco.num_parts"] = num_parts
    if config.data.zoom != zoom:
        kept["data.zoom"] = zoom
    if config.partco.recipe != recipe and "anchor" in (config.partco.recipe, recipe):
        kept["partco.recipe"] = recipe
    for key, value in kept.items():
        say(
            f"The run keeps its --{key} {value}. For {config[key]}, start a new one, with "
            "--model.init_from if you like."
        )
        config[key] = value


def _warn_of_changed_training(saved: settings.Config, config: Namespace) -> None:
    before = {f"partco.{key}": value for key, value in saved.get("partco", {}).items()}
    before |= {f"data.{key}": saved["data"][key] for key in _SHAPE_BATCHES if key in saved["data"]}
    changed = [f"--{key} {value}" for key, value in before.items() if config[key] != value]
    if changed:
        warn(
            f"The run has trained with {' '.join(changed)}, and goes on otherwise, so its "
            "config.yaml will not repeat it. For a control, start a new run."
        )


def _warn_of_lost_tools(checkpoint: dict[str, Any], trainer: Namespace) -> None:
    earlier = settings.saved_config(checkpoint).get("trainer", {})
    lost = [f"--trainer.{name}" for name in _TOOLS if earlier.get(name) and not trainer[name]]
    if lost:
        warn(
            f"The run had {' and '.join(lost)}, which a checkpoint does not restore, so it goes on "
            "without. To keep them, resume with the run's first command and --ckpt_path."
        )


def _parse(parser: LightningArgumentParser, args: list[str]) -> Any:
    # As the parser's default, SimGCD would pass its own defaults on to any host that replaces it.
    usual_host = f"--model={name_of(SimGCD)}"
    try:
        return parser.parse_args([usual_host, *args])
    except ArgumentError as error:
        listing = f"`{parser.prog} --help`"
        flags = [*parser.get_defaults().keys(), *_host_flags()]
        for typed in (arg[2:].partition("=")[0] for arg in args if arg.startswith("--")):
            name = typed.replace(".init_args", "")
            is_refused = f"--{typed}" in str(error) or f"'{name.split('.')[-1]}' is not" in str(
                error
            )
            if is_refused and not any(flag.startswith(name.rstrip("+")) for flag in flags):
                raise PartCoError(
                    f"{parser.prog.split()[-1]} has no flag --{typed}.{_suggestion(name, flags)} "
                    f"{listing} lists them."
                ) from error
        raise PartCoError(
            f"{str(error).strip()}\nCheck its spelling and value against {listing}."
        ) from error


def _host_flags() -> set[str]:
    hosts = (Host, *DEFINED_HOSTS.values())
    return {f"model.{name}" for host in hosts for name in settings.defaults_of(host)}


def _suggestion(typed: str, flags: list[str]) -> str:
    typed = typed.replace("-", "_")
    close = [flag for flag in flags if flag.endswith(f".{typed}")]
    close = close or difflib.get_close_matches(typed, flags, n=1)
    return f" Did you mean --{close[0]}?" if close else ""

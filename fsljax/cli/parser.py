"""Parses the command line. It imports nothing heavy, so that --help is fast."""

import argparse
import os
from collections.abc import Callable
from typing import Any, NoReturn

import fsljax
from fsljax.errors import escape_control_characters

_DATA_HELP = "a benchmark's name (cifar_fs, cub, ...), glyphs, tfds:NAME, or a path"
_MODEL_HELP = "a work directory, a directory made by import or tune, or a hub name"
_DEFAULT_MODEL = "facebook/dinov2-small"
_TEXT_MODEL = "google/siglip-base-patch16-224"
_CLASSIFIER_HELP = (
    "tuned, prototype, logistic_regression, ridge_regression, centred_ridge; transductive: smoothed_ridge, "
    "soft_kmeans, bd_cspn, laplacian_shot, alpha_tim, tim_balanced, pt_map_balanced; for RENet: attention, "
    "attention_transductive; for a classic method: its name, such as maml. "
    "Set hyperparameters as in ridge_regression:penalty=0.1"
)
_FEATURES_HELP = "what classifiers read (default: tuned for `tuned` and the transductive ones, else pooled)"
_PLUGIN_HELP = "a module or .py file that registers classifiers, backbones, heads or methods; may be repeated"
PLOTS = ("attention", "gradcam", "tsne", "entropy", "top3", "curves")
_SPLITS = ("train", "val", "test", "all")
# The arguments that may be paths. A shell does not expand the `~` in `--option=~/path`.
_PATH_ARGUMENTS = (
    *("check_set", "config", "confusion", "copy_to", "data", "file", "lists", "model", "out", "pictures", "save"),
    *("classes", "sheet", "support", "workdir", "workdirs"),
)


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        super().error(escape_control_characters(message))


def _make_list_parser(item_type: Callable[[str], Any]) -> Callable[[str], list[Any]]:
    def parse_list(text: str) -> list[Any]:
        return [item_type(part.strip()) for part in text.split(",")]

    parse_list.__name__ = f"comma-separated {item_type.__name__}"
    return parse_list


def _parse_positive(text: str) -> float:
    try:
        if 0 < float(text) < float("inf"):
            return float(text)
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"must be a number above 0, not {text!r}")


def _add_store_options(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("preparing data")
    group.add_argument("--side", type=int, help="store larger images at this size (default: 224)")
    _add_reader_options(group)


def _add_layout_options(group: argparse._ArgumentGroup) -> None:
    group.add_argument("--form", choices=("classes", "splits", "list"), help="CLASS/*, SPLIT/CLASS/*, or CSV lists")
    group.add_argument(
        "--class-depth", type=int, metavar="N", help="how many directory levels name a class; -1 for the innermost"
    )


def _add_labelled_data_group(parser: argparse.ArgumentParser) -> argparse._ArgumentGroup:
    group = parser.add_argument_group("reading labelled images")
    group.add_argument("--reviewed", action="store_true", help="the labels in a --copy-to directory have been checked")
    return group


def _add_reader_options(group: argparse._ArgumentGroup) -> None:
    group.add_argument("--benchmark", help="which to take from ImageNet or CUB: tiered_imagenet, cub_feat, ...")
    group.add_argument("--box-crop", choices=("auto", "yes", "no"), help="crop CUB to its boxes")
    group.add_argument("--lists", metavar="DIR", help="where train.csv, val.csv and test.csv are")
    group.add_argument("--skip-unreadable", action="store_true", default=None, help="skip unreadable images")
    _add_layout_options(group)
    group.add_argument("--file-column", metavar="NAME", help="a list's column of file names")
    group.add_argument("--label-column", metavar="NAME", help="a list's column of labels")
    group.add_argument("--split-column", metavar="NAME", help="a list's column of splits, or none")


def _add_speed_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--size", type=int, metavar="PX", help="the resolution; for DINOv2, 168 is faster than 224")
    parser.add_argument(
        "--precision",
        choices=("auto", "float32", "bfloat16", "int8"),
        help="the precision (default: auto, the fastest here that loses no accuracy)",
    )


def _add_classifier_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--classes",
        metavar="NAME,NAME|FILE.txt",
        help="class names, which need no examples; each line of the file is NAME, or NAME: DESCRIPTION",
    )
    parser.add_argument(
        "--model",
        action="append",
        help=f"{_MODEL_HELP}, or a saved classifier; repeat it for an ensemble "
        f"(default: {_DEFAULT_MODEL}, or with --classes {_TEXT_MODEL})",
    )
    parser.add_argument("--classifier", metavar="NAME", help=_CLASSIFIER_HELP)
    parser.add_argument("--features", choices=("pooled", "tuned"), help=_FEATURES_HELP)
    parser.add_argument(
        "--unsure", type=float, metavar="LEVEL", help="from 0 to 1; a higher level marks more images (default: 0.1)"
    )
    _add_speed_options(parser)


def _add_job_options(parser: argparse.ArgumentParser, sheet: str) -> None:
    parser.add_argument(
        "--support",
        metavar="DATA",
        help="one directory of examples per class, anything else that --data takes, or a saved classifier",
    )
    _add_classifier_options(parser)
    parser.add_argument("--finetune", action="store_true", help="adapt the model to the examples first")
    parser.add_argument("--suggest", type=int, metavar="N", help="name the N images most worth labelling next")
    output_format = parser.add_mutually_exclusive_group()
    output_format.add_argument("--json", action="store_true", help="print JSON instead of a table")
    output_format.add_argument("--csv", action="store_true", help="print each image's label as CSV instead")
    parser.add_argument(
        "--copy-to", metavar="DIR", help="copy the images into a directory per label; your corrections stay"
    )
    parser.add_argument("--sheet", metavar="FILE.png", help=f"draw a contact sheet of {sheet}")
    parser.add_argument("--save", metavar="FILE", help="save the classifier, to pass as --support next time")
    group = _add_labelled_data_group(parser)
    group.add_argument("--support-split", choices=_SPLITS, help="default: train if the splits share classes, else all")
    _add_reader_options(group)


def _add_host_options(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("several hosts")
    group.add_argument("--distributed", action="store_true", help="on a TPU pod or under Slurm")
    group.add_argument("--coordinator", metavar="HOST:PORT", help="elsewhere: the address of process 0")
    group.add_argument("--processes", type=int, help="with --coordinator: how many there are")
    group.add_argument("--process-id", type=int, help="with --coordinator: which this is, from 0")


def build_parser() -> argparse.ArgumentParser:
    parser = _Parser(
        "fsljax",
        description="Few-shot image classification in JAX.",
        epilog="Start with: fsljax train --config=quickstart, or: fsljax predict --support=examples/ photos/",
    )
    parser.add_argument("--version", action="version", version=f"fsljax {fsljax.__version__}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def add_command(name: str, summary: str, model: bool = False, as_json: bool = False) -> argparse.ArgumentParser:
        subparser = commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        subparser.add_argument("--plugin", action="append", default=[], metavar="MODULE", help=_PLUGIN_HELP)
        if model:
            subparser.add_argument("--model", required=True, help=_MODEL_HELP)
        if as_json:
            subparser.add_argument("--json", action="store_true", help="print JSON instead of a table")
        return subparser

    def add_training_command(name: str, summary: str) -> argparse.ArgumentParser:
        subparser = add_command(name, f"{summary}; --config.KEY=VALUE changes any field", as_json=True)
        subparser.add_argument("--config", required=True, help="a file, or a shipped config's name such as quickstart")
        subparser.add_argument("--data", help=_DATA_HELP)
        subparser.add_argument("--workdir", metavar="DIR", help="where the results go (default: under runs/)")
        _add_host_options(subparser)
        return subparser

    add_training_command("train", "train, or resume, and test")

    subparser = add_command("evaluate", "measure few-shot accuracy", model=True, as_json=True)
    subparser.add_argument("--data", help=f"{_DATA_HELP} (default: the model's own)")
    subparser.add_argument("--split", help="train, val, test or all (default: test)")
    subparser.add_argument("--way", type=int, help="classes per episode (default: 5)")
    subparser.add_argument("--shot", type=_make_list_parser(int), help="support images per class (default: 1,5)")
    subparser.add_argument("--queries", type=int, help="queries per class (default: 15)")
    episodes_help = (
        "default: as in the model's training, or 10,000; 2,000 for RENet, MAML, FRN and the Relation Network"
    )
    subparser.add_argument("--episodes", type=int, help=episodes_help)
    subparser.add_argument("--classifier", type=_make_list_parser(str), metavar="NAME[,NAME]", help=_CLASSIFIER_HELP)
    subparser.add_argument("--features", choices=("pooled", "tuned"), help=_FEATURES_HELP)
    subparser.add_argument(
        "--imbalance", type=_parse_positive, default=0.0, metavar="ALPHA", help="Dirichlet proportions of queries"
    )
    subparser.add_argument("--seed", type=int, default=0)
    _add_speed_options(subparser)
    _add_store_options(subparser)
    _add_host_options(subparser)

    subparser = add_command("predict", "label images from a few examples of each class, or from class names")
    subparser.add_argument("pictures", nargs="*", metavar="IMAGE_OR_DIR")
    _add_job_options(subparser, "every image")

    subparser = add_command("score", "measure a classifier on images whose labels you know")
    subparser.add_argument(
        "check_set", metavar="DATA", help="one directory of images per class, or anything else that --data takes"
    )
    _add_job_options(subparser, "the mistakes")
    subparser.add_argument("--confusion", metavar="FILE.png", help="draw the confusion matrix")
    subparser.add_argument("--split", choices=_SPLITS, help="the split of the check set (default: all)")

    subparser = add_command("review", "view sorted images on a local page, and correct them")
    subparser.add_argument("pictures", nargs="+", metavar="PHOTOS")
    subparser.add_argument(
        "--support", required=True, metavar="DIR", help="the examples; labels are saved here as copies"
    )
    _add_classifier_options(subparser)
    subparser.add_argument(
        "--copy-to", metavar="DIR", help="where the page copies to (default: sorted, beside the examples)"
    )
    subparser.add_argument("--port", type=int, default=0, metavar="N", help="default: any free one")
    subparser.add_argument("--no-browser", action="store_true", help="only print the address")
    _add_layout_options(_add_labelled_data_group(subparser))

    subparser = add_command("tune", "select a feature transform on validation classes", model=True, as_json=True)
    subparser.add_argument("--data", help=f"{_DATA_HELP} (default: the model's own)")
    subparser.add_argument(
        "--out", metavar="DIR", help="where the tuned model goes (default: into the model's directory)"
    )
    subparser.add_argument("--pictures", type=int, default=100, help="of each validation class (default: 100)")
    _add_store_options(subparser)

    subparser = add_command("embed", "write images' features")
    subparser.add_argument("pictures", nargs="+", metavar="IMAGE_OR_DIR")
    subparser.add_argument("--model", default=_DEFAULT_MODEL, help=f"{_MODEL_HELP} (default: {_DEFAULT_MODEL})")
    subparser.add_argument("--out", required=True, metavar="FILE.npz", help="gets the arrays paths and features")
    _add_speed_options(subparser)

    subparser = add_command("data", "read a data set, store it, and say what was found", as_json=True)
    subparser.add_argument("data", metavar="DATA", help=_DATA_HELP)
    _add_store_options(subparser)

    subparser = add_command("import", "make a model of a RENet, RFS or SKD checkpoint")
    subparser.add_argument("file", metavar="FILE", help=".safetensors or .pth")
    subparser.add_argument("--trained-on", required=True, metavar="BENCHMARK", help="cifar_fs, mini_imagenet, ...")
    subparser.add_argument("--out", required=True, metavar="DIR")
    subparser.add_argument("--size", type=int, help="the network's input, in pixels")
    subparser.add_argument("--resize", type=int, help="the size that images are resized to before the central crop")
    subparser.add_argument("--mean", type=_make_list_parser(float), metavar="R,G,B")
    subparser.add_argument("--std", type=_make_list_parser(float), metavar="R,G,B")
    subparser.add_argument("--attention-temperature", type=_parse_positive, metavar="T")

    subparser = add_command(
        "export", "write a model or a saved classifier for ONNX Runtime, PyTorch or JAX", model=True
    )
    subparser.add_argument(
        "--out", required=True, metavar="FILE", help="the suffix selects the format: .onnx, .safetensors or .jax"
    )

    subparser = add_command("plot", "draw what a model does", model=True)
    subparser.add_argument("kind", choices=PLOTS)
    subparser.add_argument("--out", required=True, metavar="FILE.png")
    subparser.add_argument("--data", help=f"{_DATA_HELP} (default: the model's own)")
    subparser.add_argument("--split", help="default: train for entropy and top3, else test")
    subparser.add_argument("--seed", type=int, default=0, help="selects the images")

    subparser = add_training_command("table", "train every row of a paper's table over seeds, skipping finished runs")
    subparser.add_argument(
        "table", metavar="TABLE", help="III, IV, V, VI or VII of BFAU, or 2 of the CSA and CAA paper"
    )
    subparser.add_argument("--seeds", type=_make_list_parser(int), default=[0], metavar="N[,N]")

    subparser = add_command("report", "one table over runs, seeds pooled, beside the papers' figures", as_json=True)
    subparser.add_argument("workdirs", nargs="+", metavar="WORKDIR")
    return parser


def parse_arguments(arguments: list[str]) -> argparse.Namespace:
    """Parse `arguments`, and collect `--config.KEY=VALUE` and `--config.KEY VALUE` as `overrides`."""
    arguments = _move_plugins_after_command(arguments)
    if arguments and arguments[0].startswith("--") and arguments[0] not in ("--help", "--version"):
        arguments = ["train", *arguments]
    overrides, other_arguments, remaining = {}, [], iter(arguments)
    for argument in remaining:
        if argument.startswith("--config.") and arguments[0] in ("train", "table"):
            key, equals, value = argument.removeprefix("--config.").partition("=")
            overrides[key] = value if equals else next(remaining, "")
        else:
            other_arguments.append(argument)
    args = build_parser().parse_args(other_arguments or ["--help"], argparse.Namespace(overrides=overrides))
    _expand_home_directories(args)
    return args


def _move_plugins_after_command(arguments: list[str]) -> list[str]:
    """Accept `fsljax --plugin=MODULE COMMAND` as well as `fsljax COMMAND --plugin=MODULE`."""
    index = 0
    while index < len(arguments) and arguments[index].partition("=")[0] == "--plugin":
        index += 1 if "=" in arguments[index] else 2
    return [*arguments[index:], *arguments[:index]]


def _expand_home_directories(args: argparse.Namespace) -> None:
    """Relative paths stay relative, since results report them as they were given."""
    for name in _PATH_ARGUMENTS:
        if isinstance(value := getattr(args, name, None), list):
            setattr(args, name, list(map(os.path.expanduser, value)))
        elif isinstance(value, str):
            setattr(args, name, os.path.expanduser(value))

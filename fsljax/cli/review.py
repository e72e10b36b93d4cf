"""The `review` command."""

import contextlib
import gc
import itertools
import os
import secrets
import socket
import sys
import threading
import webbrowser
from argparse import Namespace
from collections.abc import Sequence
from pathlib import Path

import uvicorn

from fsljax import console, files
from fsljax.cli.data import get_read_options
from fsljax.errors import UserError, format_truncated_list
from fsljax.outputs import guard, job_inputs, sorting
from fsljax.prediction import classifier_file, unsure
from fsljax.prediction.class_names import match_descriptions, read_classes_option
from fsljax.prediction.ensemble import load_models
from fsljax.review.app import build_app
from fsljax.review.fitting import ClassifierOptions
from fsljax.review.session import ReviewSession
from fsljax.review.support_directory import SupportDirectory
from fsljax.review.watcher import watch_files
from fsljax.serialization import model_file

_MAX_PORT = 2**16 - 1
# A request releases the GIL at every system call, and waits this long to regain it from a busy background thread.
_THREAD_SWITCH_INTERVAL_SECONDS = 0.0005


def review(args: Namespace) -> None:
    """Serves the review page on the loopback interface until the process is interrupted."""
    _check_arguments(args)
    output_directory = _get_output_directory(args)
    job_inputs.read_queries(args.pictures, [output_directory, args.support])  # fails before the model is loaded
    with socket.create_server(("127.0.0.1", args.port)) as listener:
        support = SupportDirectory(args.support, args.pictures, output_directory, get_read_options(args), args.reviewed)
        session = ReviewSession(support, args.pictures, _load_classifier_options(args, list(support.class_directories)))
        with contextlib.closing(session), watch_files(session), contextlib.suppress(KeyboardInterrupt):
            token = secrets.token_urlsafe(24)
            url = f"http://127.0.0.1:{listener.getsockname()[1]}/?token={token}"
            print(url, flush=True)
            console.log_info(f"Labels are saved immediately in {args.support}. Press Ctrl-C to stop.")
            console.disable_logging()  # the page shows the progress
            if not args.no_browser:
                threading.Thread(target=webbrowser.open, args=[url], daemon=True).start()
            sys.setswitchinterval(_THREAD_SWITCH_INTERVAL_SECONDS)
            gc.freeze()  # a full collection would otherwise traverse the imported modules, and delay a request
            uvicorn.Server(uvicorn.Config(build_app(session, token), log_level="error", ws="none")).run([listener])


def _check_arguments(args: Namespace) -> None:
    if args.unsure is not None:
        unsure.check_level(args.unsure)
    if not 0 <= args.port <= _MAX_PORT:
        raise UserError(f"--port must be from 0 to {_MAX_PORT}, not {args.port}.")
    for path in args.pictures:
        if not os.path.exists(path):
            raise UserError(f"No such file or directory: {path}.")
    if model_file.read_kind(args.support) == "classifier":
        raise UserError(
            f"--support={args.support} is a saved classifier. Pass it as --model, and give --support a directory, "
            "in which review saves the labels."
        )


def _load_classifier_options(args: Namespace, classes: Sequence[str]) -> ClassifierOptions:
    sources = args.model or []
    saved_path = next((source for source in sources if model_file.read_kind(source) == "classifier"), None)
    if saved_path is None:
        descriptions = None if args.classes is None else match_descriptions(read_classes_option(args.classes), classes)
        model = load_models(sources, args.size, args.precision, descriptions)
        unsure_level = unsure.DEFAULT_LEVEL if args.unsure is None else args.unsure
        return ClassifierOptions(model, args.classifier or "tuned", args.features, unsure_level)
    fixed_options = {"--classifier": args.classifier, "--features": args.features, "--size": args.size}
    fixed_options |= {"--classes": args.classes, "any other --model": len(sources) > 1}
    conflicts = [name for name, value in fixed_options.items() if value]
    if conflicts:
        raise UserError(
            f"--model={saved_path} is a saved classifier, which fixes {format_truncated_list(conflicts)}. "
            "Omit those options."
        )
    predictor = classifier_file.load_classifier(saved_path, args.precision)
    if args.unsure is not None:
        predictor = predictor.with_unsure_level(args.unsure)
    return ClassifierOptions.from_predictor(predictor)


def _get_output_directory(args: Namespace) -> str:
    if not args.copy_to:
        return str(_find_default_output_directory(args.support, args.pictures))
    output_directory = files.resolve_path(args.copy_to)
    sorting.check_output_directory(output_directory)
    guard.check_writable(output_directory, f"Cannot write --copy-to={args.copy_to}")
    return str(output_directory)


def _find_default_output_directory(support_directory: str, query_paths: Sequence[str]) -> Path:
    """Returns `sorted` beside the support directory, with a number if that is an input or was not made by fsljax."""
    input_paths = {files.resolve_path(path) for path in (support_directory, *query_paths)}
    parent = files.resolve_path(support_directory).parent
    names = itertools.chain(["sorted"], (f"sorted ({number})" for number in itertools.count(2)))
    candidates = (parent / name for name in names if parent / name not in input_paths)
    return next(path for path in candidates if not path.exists() or sorting.is_sorted_directory(path))

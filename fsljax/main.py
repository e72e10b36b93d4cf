"""The `fsljax` command. With options but no command, it trains."""

import atexit
import gc
import importlib
import io
import logging
import os
import re
import sys

from fsljax import plugins, signals
from fsljax.cli.huge_pages import restart_with_huge_pages
from fsljax.cli.parser import parse_arguments
from fsljax.errors import UserError, escape_control_characters

# Each command imports only what it needs.
_COMMAND_MODULES = {
    **dict.fromkeys(("train", "table", "report", "evaluate", "tune"), "research"),
    **dict.fromkeys(("predict", "score", "embed"), "prediction"),
    **dict.fromkeys(("import", "export", "plot"), "models"),
    "data": "data",
    "review": "review",
}
# XLA has no exception class for this. The text depends on the backend and on the stage that fails.
_ALLOCATION_FAILURE = re.compile("RESOURCE_EXHAUSTED|out of memory|failed to allocate|bad_alloc", re.IGNORECASE)
_MEMORY_ADVICE = {
    **dict.fromkeys(
        ("train", "table"),
        "Use smaller batches or episodes. Or add --config.model.recompute=yes or --config.stream=yes, and the run "
        "resumes.",
    ),
    "evaluate": "Lower --way, --shot, --queries or --size.",
}
_PREDICTION_MEMORY_ADVICE = (
    "Use fewer images or a smaller image size. A learnt classifier such as maml needs far more memory per support "
    "image than the default one."
)


def main(arguments: list[str] | None = None) -> int:
    args = parse_arguments(sys.argv[1:] if arguments is None else arguments)
    if arguments is None:
        restart_with_huge_pages()
        # Importing and tracing make many objects and little garbage; collecting it often costs a fifth of a short run.
        gc.set_threshold(50_000)
        atexit.register(gc.freeze)
        signals.interrupt_on_sigterm()
        sys.unraisablehook = _report_unraisable
    logging.getLogger("absl").setLevel(logging.CRITICAL)  # Orbax logs a traceback for errors that are reported below
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a file's name need not be valid text
    try:
        for plugin in args.plugin:
            plugins.load_plugin(plugin)
        module = importlib.import_module(f"fsljax.cli.{_COMMAND_MODULES[args.command]}")
        getattr(module, "import_" if args.command == "import" else args.command)(args)
        sys.stdout.flush()
    except UserError as error:
        return _report_error(str(error))
    except BrokenPipeError:  # the reader, such as `head`, has exited
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    except OSError as error:
        location = f" ({error.filename})" if error.filename else ""
        return _report_error(
            f"{error.strerror or error}{location}. Fix that, or use another path, and run the command again."
        )
    except (MemoryError, RuntimeError, ValueError) as error:
        if not (isinstance(error, MemoryError) or _ALLOCATION_FAILURE.search(str(error))):
            raise
        return _report_error(f"Out of memory. {_MEMORY_ADVICE.get(args.command, _PREDICTION_MEMORY_ADVICE)}")
    except KeyboardInterrupt:
        _report_error("Interrupted." + (" The same command resumes." if args.command in ("train", "table") else ""))
        return 130
    return 0


def _report_unraisable(unraisable: "sys.UnraisableHookArgs") -> None:
    """After one write of a checkpoint fails, TensorStore reports each pending one as never awaited."""
    if str(unraisable.exc_value) != "Event loop is closed":
        sys.__unraisablehook__(unraisable)


def _report_error(message: str) -> int:
    print("fsljax:", escape_control_characters(message, keep="\n"), file=sys.stderr)
    return 1


if __name__ == "__main__":
    sys.exit(main())

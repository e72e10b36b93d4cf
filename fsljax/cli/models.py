"""The commands `import`, `export` and `plot`."""

import dataclasses
from argparse import Namespace

from fsljax import files
from fsljax.cli import printing
from fsljax.errors import UserError
from fsljax.heads.renet.head import RENet
from fsljax.loading import load
from fsljax.outputs.guard import OutputFile, check_outputs, guard_outputs
from fsljax.serialization import model_file


def import_(args: Namespace) -> None:
    from fsljax.pretrained.importing import import_checkpoint

    options = {name: getattr(args, name) for name in ("size", "resize", "mean", "std")}
    preprocessing = {
        name: tuple(value) if isinstance(value, list) else value for name, value in options.items() if value is not None
    }
    model = import_checkpoint(args.file, args.trained_on, args.attention_temperature, **preprocessing)
    model_file.check_model_directory(files.resolve_path(args.out), model)
    model_file.save_model(model, files.resolve_path(args.out))
    settings = {"architecture": "ResNet-12 of RFS or SKD", **dataclasses.asdict(model.preprocessing)}
    if isinstance(model.network.head, RENet):
        settings |= {"architecture": "RENet", "attention temperature": model.network.head.attention_temperature}
    settings["base classes"] = f"the {len(model.provenance.base_classes)} of {model.provenance.data}"
    printing.print_table(["setting", "assumed"], settings.items())
    print(f"\nSaved in {args.out}")


def export(args: Namespace) -> None:
    from fsljax.export import formats
    from fsljax.prediction import classifier_file

    export_format = formats.select_format(args.out)
    formats.check_export_path(args.out, export_format)
    is_classifier = model_file.read_kind(args.model) == "classifier"
    source = classifier_file.load_classifier(args.model) if is_classifier else load(args.model)
    exported = export_format.serialize(source)
    files.write_bytes(args.out, exported.content)
    print(f"Wrote {args.out}.", "\n".join(exported.usage))


def plot(args: Namespace) -> None:
    from fsljax.evaluation.protocol import open_model_data
    from fsljax.plots import attention, base_classes, curves, gradcam, is_plot, save_figure, tsne

    if not 0 <= args.seed < 2**32:
        raise UserError(f"The seed must be from 0 to {2**32 - 1}.")
    output = OutputFile("--out", args.out, "plot", is_plot)
    check_outputs([output])
    if args.kind == "curves":
        figure = curves.plot_curves(files.resolve_path(args.model))
    else:
        plot_function, default_split = {
            "attention": (attention.plot_attention, "test"),
            "gradcam": (gradcam.plot_gradcam, "test"),
            "tsne": (tsne.plot_tsne, "test"),
            "entropy": (base_classes.plot_entropy, "train"),
            "top3": (base_classes.plot_top3, "train"),
        }[args.kind]
        model = load(args.model)
        figure = plot_function(
            model, open_model_data(model.provenance, args.data).split(args.split or default_split), args.seed
        )
    with guard_outputs(output):
        save_figure(figure, args.out)
    print(f"Wrote {args.out}")

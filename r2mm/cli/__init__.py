"""The ``r2mm`` command. Nothing heavy is imported until the arguments are known to be right."""

import sys
from collections.abc import Sequence

from r2mm.cli.parser import build_parser
from r2mm.errors import UserError
from r2mm.text import printable

_EXTRAS = {
    "mmdet": ("mmengine", "mmcv", "mmdet", "cv2", "pkg_resources", "hotcoco", "rich", "matplotlib", "defusedxml"),
    "export": ("onnx", "onnxruntime", "openvino"),
}


def main(arguments: Sequence[str] | None = None) -> int:
    args = build_parser().parse_args(arguments)
    try:
        return args.run(args) or 0
    except (UserError, OSError) as error:
        message = str(error)
    except ModuleNotFoundError as error:
        missing = str(error.name).partition(".")[0]
        if not (extras := [extra for extra, modules in _EXTRAS.items() if missing in modules]):
            raise
        message = f"this needs {missing}: install r2mm with its [{extras[0]}] extra"
    except KeyboardInterrupt:
        print(
            "\ninterrupted" + ("; --resume continues from last.pth" if args.command == "train" else ""), file=sys.stderr
        )
        return 130
    print(f"r2mm {args.command}: error: {printable(' '.join(message.splitlines()))}", file=sys.stderr)
    return 1

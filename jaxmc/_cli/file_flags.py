"""The flags that say how a file is read or written, which the commands share."""

import argparse
import io

from jaxmc._files.grids import Dialect


def add_flags(
    parser: argparse.ArgumentParser, of_header: str
) -> argparse._ArgumentGroup:
    group = parser.add_argument_group("reading")
    add = group.add_argument
    add("--separator", type=_separator, help="such as ';', '::', 'tab' or 'space'")
    add("--no-quotes", action="store_true", help="quotation marks are part of the text")
    add("--decimal", choices=[".", ","], metavar="MARK", help="'.' or ','")
    add("--encoding", type=_encoding, help="default: UTF-8")
    add("--skip-rows", type=int, default=0, metavar="N", help="at the top of FILE")
    add("--header", action=argparse.BooleanOptionalAction, help=of_header)
    add("--sheet", metavar="NAME", help="of an .xlsx FILE (default: the first)")
    return group


def add_escape_flag(group: argparse._ArgumentGroup) -> None:
    group.add_argument(
        "--escape-formulas",
        action=argparse.BooleanOptionalAction,
        help="in text files, put ' before labels that a spreadsheet would take for "
        "formulas (default: if they come from .xlsx or .parquet)",
    )


def of_all_files(args: argparse.Namespace) -> Dialect:
    marks = args.separator, args.decimal, args.encoding
    return Dialect(*marks, missing=tuple(args.missing), quotes=not args.no_quotes)


def of_file(args: argparse.Namespace, dialect: Dialect) -> Dialect:
    """Add the flags that hold for FILE alone."""
    own = {name: getattr(args, name) for name in ("skip_rows", "sheet", "header")}
    return dialect._replace(**own)


def names(text: str) -> list[str]:
    return [name.strip() for name in text.split(",") if name.strip()]


def _separator(text: str) -> str:
    separator = {"tab": "\t", r"\t": "\t", "space": " "}.get(text.lower(), text)
    is_word = len(separator) > 1 and any(map(str.isalnum, separator))
    if not separator or is_word or set(separator) & set('"\r\n'):
        raise argparse.ArgumentTypeError("give marks such as ; or ::, tab or space")
    return separator


def _encoding(text: str) -> str:
    try:
        io.TextIOWrapper(io.BytesIO(), text)
    except LookupError:
        raise argparse.ArgumentTypeError("give one such as cp1252 or utf-16") from None
    return text

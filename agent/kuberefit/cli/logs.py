"""Logging for the long-running commands. The library itself configures none."""

import json
import logging
from enum import StrEnum
from typing import Annotated

import typer


class Format(StrEnum):
    text = "text"
    json = "json"


FormatOption = Annotated[Format, typer.Option(help="How to write log lines.")]
# What the library passes as `extra`.
RECORD_FIELDS = ("job", "version", "revision", "replica", "rank")


class Formatter(logging.Formatter):
    def __init__(self, style: str, fields: dict[str, str]) -> None:
        super().__init__()
        self._json = style == Format.json
        self._fields = {name: value for name, value in fields.items() if value}

    def format(self, record: logging.LogRecord) -> str:
        fields = self._fields | {n: vars(record)[n] for n in RECORD_FIELDS if n in vars(record)}
        time, message = self.formatTime(record), super().format(record)
        if self._json:
            line = {"time": time, "level": record.levelname, "logger": record.name}
            return json.dumps(line | {"message": message} | fields)
        context = "".join(f" {name}={value}" for name, value in fields.items())
        return f"{time} {record.levelname}{context} {message}"


def configure(style: str, **fields: str) -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(Formatter(style, fields))
    logging.basicConfig(level=logging.INFO, handlers=[handler], force=True)

"""Read TOML files into typed records, with errors that name the file, the key, and what to write instead."""

import tomllib
import typing
from pathlib import Path
from typing import Annotated, Any, TypeVar

import msgspec
import msgspec.inspect

from harness.errors import HarnessError

Positive = Annotated[int, msgspec.Meta(gt=0)]
Count = Annotated[int, msgspec.Meta(ge=0)]


class Table(msgspec.Struct, forbid_unknown_fields=True):
    """The base of every record that is read from TOML. A misspelt key is refused, as ignoring it could change a result.

    A field may be text, a number, a boolean, a `Literal`, another `Table`, a tuple of any of those, or optional.
    """


T = TypeVar("T", bound=Table)


def load_toml(path: Path, form: type[T]) -> T:
    """Return a whole file as one record."""
    return _convert(_parse(path), form, str(path))


def load_toml_tables(path: Path, form: type[T]) -> dict[str, T]:
    """Return a record for each table of a file whose tables the user names, by that name."""
    return {name: _convert(table, form, f"[{name}] in {path}") for name, table in _parse(path).items()}


def _parse(path: Path) -> dict[str, Any]:
    try:
        # Editors on Windows add a byte order mark, and a comment in another encoding does no harm.
        return tomllib.loads(path.read_text("utf-8-sig", errors="replace"), parse_float=_number)
    except OSError as error:
        raise HarnessError(f"cannot read {path}: {error.strerror}") from None
    except tomllib.TOMLDecodeError as error:
        raise HarnessError(f"{path} is not valid TOML: {error}; correct that, and save it as UTF-8") from None


def _number(text: str) -> int | float:
    """TOML takes `48e6` for a float, but people write a clock that way."""
    value = float(text)
    return int(value) if value.is_integer() else value


def _convert(table: object, form: type[T], where: str) -> T:
    try:
        return msgspec.convert(table, form)
    except msgspec.ValidationError as error:
        raise HarnessError(_mistake(table, form, where) or f"{where}: {error}") from None


def _mistake(table: object, form: type[Table], where: str) -> str | None:
    """Describe the first mistake in a table. msgspec's own message lacks the value and the keys to choose from."""
    fields = {field.encode_name: field for field in msgspec.structs.fields(form)}
    required = [key for key, field in fields.items() if field.required]
    if not isinstance(table, dict):
        return f"{where} must be a table with {', '.join(required or fields)}, got {table!r:.60}"
    if unknown := [key for key in table if key not in fields]:
        return f"{where} has the unknown key {unknown[0]!r}; its keys are {', '.join(fields)}"
    if missing := [key for key in required if key not in table]:
        return f"{where} lacks the key {missing[0]!r}; add it"
    for key, value in table.items():
        try:
            msgspec.convert(value, fields[key].type)
        except msgspec.ValidationError:
            return _mistake_in_value(key, value, fields[key].type, where)
    return None


def _mistake_in_value(key: str, value: object, annotation: Any, where: str) -> str:
    for form in _tables_in(annotation):
        for table in value if isinstance(value, list) else [value]:
            if mistake := _mistake(table, form, f"[{key}] in {where}"):
                return mistake
    return f"{where}: {key} must be {_in_words(msgspec.inspect.type_info(annotation))}, got {value!r:.60}"


def _tables_in(annotation: Any) -> list[type[Table]]:
    if isinstance(annotation, type) and issubclass(annotation, Table):
        return [annotation]
    return [form for part in typing.get_args(annotation) for form in _tables_in(part)]


def _in_words(kind: msgspec.inspect.Type) -> str:
    match kind:
        case msgspec.inspect.UnionType(types):  # an optional key, as TOML has no None
            return _in_words(types[0])
        case msgspec.inspect.IntType() | msgspec.inspect.FloatType():
            fraction = " without a fraction" if isinstance(kind, msgspec.inspect.IntType) else ""
            most = "" if kind.le is None else f" (at most {kind.le})"
            zero = ", or 0" if kind.ge == 0 else ""
            return f"a positive number{fraction}{most}{zero}"
        case msgspec.inspect.StrType():
            return "text in quotes"
        case msgspec.inspect.BoolType():
            return "true or false"
        case msgspec.inspect.LiteralType(values):
            return " or ".join(map(repr, values))
        case msgspec.inspect.CollectionType():
            return f"a list{' of one or more items' if kind.min_length else ''}, each {_in_words(kind.item_type)}"
        case msgspec.inspect.TupleType(item_types):
            return f"a list of {len(item_types)} items ({'; '.join(map(_in_words, item_types))})"
    return "a table"

"""Text made from a row's fields, such as `Question: {question}`. It looks values up, and evaluates nothing."""

from collections.abc import Callable
from string import Formatter
from typing import Any

from ...errors import InputError


class Template:
    """`mark` changes the template's own text, and never a field's."""

    def __init__(self, text: str, key: str, mark: Callable[[str], str] = str) -> None:
        self.key = key
        try:
            parts = list(Formatter().parse(text))
        except ValueError as error:
            raise InputError(f"{key} is not a template ({error}); a brace itself is written twice") from None
        if any(name == "" or form or conversion for _, name, form, conversion in parts):
            raise InputError(f"{key} has braces with something other than a field's name; a brace is written twice")
        if text and all(name is None for _, name, _, _ in parts):
            raise InputError(f'{key} is the same for every row: put the name of a field in braces, as in "{{answer}}"')
        self.fields = [name for _, name, _, _ in parts if name is not None]
        literals = [""]
        for literal, name, _, _ in parts:
            literals[-1] += literal
            literals += [""] * (name is not None)
        self._literals = list(map(mark, literals))

    def values(self, row: dict[str, Any], place: str, spell: Callable[[Any, str], str | None]) -> list[str | None]:
        """Return the text of each field. `spell` makes it from the field's value and a name for errors."""
        return [spell(self._value(row, name, place), f"{place}: {{{name}}}") for name in self.fields]

    def fill(self, values: list[str | None]) -> str:
        return "".join(literal + (value or "") for literal, value in zip(self._literals, [*values, ""], strict=True))

    def _value(self, row: dict[str, Any], name: str, place: str) -> Any:
        value: Any = row
        for part in [name] if name in row else name.split("."):
            inside = {str(index): each for index, each in enumerate(value)} if isinstance(value, list) else value
            if not isinstance(inside, dict) or part not in inside:
                present = f", only {list(inside)[:20]}" if isinstance(inside, dict) else ""
                raise InputError(f"{place}: {self.key} needs {{{name}}}, but there is no field {part!r}{present}")
            value = inside[part]
        if isinstance(value, dict | list):
            inner = next(iter(value), "NAME") if isinstance(value, dict) else 0
            raise InputError(f"{place}: {{{name}}} in {self.key} is not text; name a part, as in {{{name}.{inner}}}")
        return value

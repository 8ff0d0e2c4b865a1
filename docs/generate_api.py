"""Print api.md from the docstrings of the public names: `make docs`."""

import inspect
import re
from importlib import import_module

PACKAGES = ["", ".reference", ".nn", ".models", ".data", ".training", ".diagnostics"]
PACKAGES += [".forecaster", ".reproduction"]
HEADER = """# API reference

Every public name, as `help()` shows it. `make docs` generates this page from the docstrings. For
the adapters, see [Integrations](integrations.md).
"""


def format_signature(function):
    """Return the parameters without annotations, whose text depends on library versions."""
    parameters = inspect.signature(function).parameters.values()
    plain = [p.replace(annotation=p.empty) for p in parameters if p.name not in ("self", "cls")]
    return re.sub(r"<[^<>]*>", "...", str(inspect.Signature(plain)))


def format_entry(name, value, indent=""):
    signature = format_signature(value) if callable(value) else ""
    lines = [f"{name}{signature}", *(f"    {line}" for line in inspect.getdoc(value).splitlines())]
    return "\n".join(f"{indent}{line}".rstrip() for line in lines)


def iterate_members(cls):
    """Yield the public methods and properties that `cls` itself documents."""
    for name, member in vars(cls).items():
        is_routine = inspect.isfunction(member) or isinstance(member, classmethod | staticmethod)
        if name[0] != "_" and (is_routine or isinstance(member, property)) and member.__doc__:
            yield name, getattr(cls, name)


def generate_page():
    sections, listed_values = [HEADER], []
    for suffix in PACKAGES:
        package = import_module(f"lagkernels{suffix}")
        sections.append(f"## `{package.__name__}`\n")
        for name in package.__all__:
            value = getattr(package, name)
            if inspect.ismodule(value) or any(value is other for other in listed_values):
                continue
            listed_values.append(value)
            if not callable(value):  # a table of names
                sections.append(f"### `{name}`\n\n{', '.join(f'`{key}`' for key in value)}\n")
                continue
            entries = [format_entry(name, value)]
            if inspect.isclass(value):
                entries += [format_entry(f".{n}", m, "    ") for n, m in iterate_members(value)]
            body = "\n\n".join(entries)
            sections.append(f"### `{name}`\n\n```text\n{body}\n```\n")
    return "\n".join(sections)


if __name__ == "__main__":
    print(generate_page(), end="")

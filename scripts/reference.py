"""Prints docs/reference.md, from the operand tables that the Python package shows as help."""

import re
from typing import Any

import sluice

INTRODUCTION = """\
# Reference

Each plan's spec and operands. C++ fills `NameSpec` and `NameOperands` with these names, and Python
takes them as keywords. The headers in [include/sluice/ops](../include/sluice/ops) explain each
field of a spec, and [plans.md](plans.md) has the rules that all plans share.

In a form, `float` is bf16, f16 or f32, and `index` is i32, u32 or i64. A word that names a field of
the spec stands for its value. Any other extent is the call's choice, up to the spec's maximum, and
is the same wherever it occurs. An operand whose only forms do not apply is left out. Unless a note
says otherwise, the last axis has consecutive elements and the others have any positive stride.

<!-- Made by `make reference` from the operand tables. -->"""


def keywords(function: Any) -> list[tuple[str, str]]:
    """Each keyword's name, and its default or nothing."""
    signature, _, defaults = function.__nb_signature__[0]
    parameters = re.findall(r", (\w+): [^=,)]+(?:= ([^,)]+))?", signature.split("*", 1)[1])
    return [
        (name, str(defaults[int(default.lstrip("\\="))]) if default.startswith("\\") else default)
        for name, default in parameters
    ]


def section(plan: Any) -> str:
    spec = getattr(sluice, plan.__name__.replace("Plan", "Spec"))
    fields = [
        f"`{name}={value}`" if value else f"`{name}`" for name, value in keywords(spec.__init__)
    ]
    defaults = {name: value for name, value in keywords(plan.execute) if value not in ("", "None")}
    lines = [f"## {plan.__name__}", "", plan.__doc__, "", f"Spec: {', '.join(fields)}.", ""]
    lines += ["| Operand | Form | Notes |", "|---|---|---|"]
    rows = re.findall(r"^(\w+): (.*?)(, written)?(?:\n    (.*))?$", plan.execute.__doc__, re.M)
    for name, form, written, note in rows:
        forms = "<br>".join(f"`{each}`" if "[" in each else each for each in form.split(" | "))
        notes = [
            "Written." if written else "",
            note,
            f"By default {defaults[name]}." if name in defaults else "",
        ]
        lines.append(f"| `{name}` | {forms} | {' '.join(filter(None, notes))} |")
    return "\n".join(lines).replace(" * ", r" \* ")


if __name__ == "__main__":
    plans = [value for name, value in sorted(vars(sluice).items()) if name.endswith("Plan")]
    print(INTRODUCTION, *map(section, plans), sep="\n\n")

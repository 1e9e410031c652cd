import re

KIB, MIB, GIB = 1 << 10, 1 << 20, 1 << 30
_UNITS = {"mib": MIB, "gib": GIB, "tib": GIB << 10, "mb": 10**6, "gb": 10**9, "tb": 10**12}


def show_bytes(size: float) -> str:
    name, unit = ("GiB", GIB) if abs(size) >= GIB else ("MiB", MIB) if abs(size) >= MIB else ("KiB", KIB)
    return f"{size / unit:,.2f} {name}"


def read_bytes(text: str) -> int | None:
    """Of a size such as 24GiB or 1.5 GB; None if it is not one."""
    match = re.fullmatch(rf"(\d{{1,9}}(?:\.\d+)?) ?({'|'.join(_UNITS)})", text.strip().lower())
    return round(float(match[1]) * _UNITS[match[2]]) if match else None

"""JSON schemas that allow only what a type of Avro or Protobuf can hold."""

from typing import Any

from tailrace_gateway.apis.encoding import Json

MAX_EXACT_INTEGER = 2**53 - 1  # The grammar's compiler holds bounds as floats.
MAX_NUMBER = 10**15

LEAP_YEAR = "([12][0-9](0[48]|[2468][048]|[13579][26])|1[26]00|2[048]00)"
DAY = "((0[1-9]|1[0-2])-(0[1-9]|1[0-9]|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31)"
DATE = f"([12][0-9]{{3}}-{DAY}|{LEAP_YEAR}-02-29)"
TIME = "([01][0-9]|2[0-3]):[0-5][0-9]:[0-5][0-9]"
UUID = "[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}"
BASE64_DIGIT = "[A-Za-z0-9+/]"
BASE64_ENDINGS = "", f"{BASE64_DIGIT}{{2}}==", f"{BASE64_DIGIT}{{3}}="  # by the bytes left over

NULL: Json = {"type": "null"}
BOOLEAN: Json = {"type": "boolean"}
STRING: Json = {"type": "string"}
NUMBER: Json = {"type": "number", "minimum": -MAX_NUMBER, "maximum": MAX_NUMBER}


def integer(bits: int, *, signed: bool = True) -> Json:
    highest = min(2 ** (bits - 1 if signed else bits) - 1, MAX_EXACT_INTEGER)
    return {"type": "integer", "minimum": -highest if signed else 0, "maximum": highest}


def text_like(pattern: str) -> Json:
    return {"type": "string", "pattern": f"^{pattern}$"}


def base64_text(size: int | None = None) -> Json:
    if size is None:
        return text_like(f"({BASE64_DIGIT}{{4}})*({'|'.join(BASE64_ENDINGS[1:])})?")
    whole_groups, left_over = divmod(size, 3)
    return text_like(f"{BASE64_DIGIT}{{{4 * whole_groups}}}{BASE64_ENDINGS[left_over]}")


def decimal_text(precision: int, scale: int) -> Json:
    whole = f"(0|[1-9][0-9]{{0,{precision - scale - 1}}})" if precision > scale else "0"
    fraction = rf"(\.[0-9]{{1,{scale}}})?" if scale else ""
    return text_like(f"-?{whole}{fraction}")


def record(properties: dict[str, Any]) -> Json:
    return {
        "type": "object",
        "properties": properties,
        "required": list(properties),
        "additionalProperties": False,
    }


def reference(name: str) -> Json:
    return {"$ref": f"#/$defs/{name}"}

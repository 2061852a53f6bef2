"""The values of `format` that are enforced. Any other is only an annotation, as the standard has it.

Each leaves out what pydantic or zod would refuse, though its RFC allows it: a leap second, the year 0, an address at a
host without a dot or with signs such as `{` before the `@`.
"""

import functools

from firstlight.frontend.patterns import regex_syntax
from firstlight.frontend.patterns.terms import Term

_YEAR = r"(?:[1-9]\d{3}|0[1-9]\d\d|00[1-9]\d|000[1-9])"
_FOURTH = r"(?:0[48]|[2468][048]|[13579][26])"
_DAY = r"(?:(?:0[1-9]|1[0-2])-(?:0[1-9]|1\d|2[0-8])|(?:0[13-9]|1[0-2])-(?:29|30)|(?:0[13578]|1[02])-31)"
_DATE = rf"(?:{_YEAR}-{_DAY}|(?:\d\d{_FOURTH}|{_FOURTH}00)-02-29)"
_CLOCK = r"(?:[01]\d|2[0-3]):[0-5]\d"
_TIME = rf"{_CLOCK}:[0-5]\d(?:\.\d{{1,9}})?(?:Z|[+-]{_CLOCK})"
_SPAN_TIME = r"T(?:#H(?:#M(?:#S)?)?|#M(?:#S)?|#S)"
_SPAN = rf"P(?:(?:#Y(?:#M(?:#D)?)?|#M(?:#D)?|#D)(?:{_SPAN_TIME})?|{_SPAN_TIME}|#W)".replace("#", r"\d{1,6}")

_BYTE = r"(?:25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d)"
_IPV4 = rf"{_BYTE}(?:\.{_BYTE}){{3}}"
_GROUP = "[0-9a-fA-F]{1,4}"
_SHORTENED = (rf"(?:{_GROUP}:){{{left}}}(?::|(?::{_GROUP}){{1,{7 - left}}})" for left in range(1, 7))
_IPV6 = rf"(?:(?:{_GROUP}:){{7}}(?:{_GROUP}|:)|:(?::|(?::{_GROUP}){{1,7}})|{'|'.join(_SHORTENED)})"
_NET4, _NET6 = rf"{_IPV4}/(?:3[0-2]|[12]?\d)", rf"{_IPV6}/(?:12[0-8]|1[01]\d|[1-9]?\d)"
_LABEL = "[a-zA-Z0-9]+(?:-[a-zA-Z0-9]+)*"
_HOST = rf"(?:{_LABEL}\.)*[a-zA-Z][a-zA-Z0-9]*(?:-[a-zA-Z0-9]+)*"
_EMAIL = rf"[\w+-]+(?:[.'][\w+-]+)*@(?:{_LABEL}\.)+[a-zA-Z]{{2,24}}"

_URL_CHARACTER = r"(?:[\w.~!$&'()*+,;=:@-]|%[0-9a-fA-F]{2})"
_PATH = rf"(?:/|{_URL_CHARACTER})*"
_QUERY = rf"(?:\?(?:[/?]|{_URL_CHARACTER})*)?(?:#(?:[/?]|{_URL_CHARACTER})*)?"
_PORT = r"(?:\d{1,4}|[1-5]\d{4}|6[0-4]\d{3}|65[0-4]\d\d|655[0-2]\d|6553[0-5])"
_AUTHORITY = rf"(?:[\w.~:-]+@)?(?:{_HOST}|{_IPV4}|\[{_IPV6}\])(?::{_PORT})?"
_SCHEME = "[a-zA-Z][a-zA-Z0-9+.-]*"
_URI = rf"(?:{_SCHEME}://{_AUTHORITY}(?:/{_PATH})?|file:///{_PATH}|{_SCHEME}:{_URL_CHARACTER}{_PATH}){_QUERY}"


def _uuid(version: str = "[0-9a-fA-F]", variant: str = "[0-9a-fA-F]") -> str:
    return f"#{{8}}-#{{4}}-{version}#{{3}}-{variant}#{{3}}-#{{12}}".replace("#", "[0-9a-fA-F]")


FORMATS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}T{_TIME}",
    "duration": _SPAN,
    "email": _EMAIL,
    "hostname": _HOST,
    "ipv4": _IPV4,
    "ipv6": _IPV6,
    "uri": _URI,
    "uuid": _uuid(),
    "json-pointer": "(?:/(?:[^~/]|~[01])*)*",
    # pydantic's own
    **{f"uuid{version}": _uuid(version, "[89abAB]") for version in "1345678"},
    "ipvanyaddress": f"{_IPV4}|{_IPV6}",
    "ipv4interface": _NET4,
    "ipv6interface": _NET6,
    "ipvanyinterface": f"{_NET4}|{_NET6}",
    "name-email": rf"{_EMAIL}|\w+(?: \w+)* <{_EMAIL}>",
    "fraction": r"-?\d+(?:/[1-9]\d*|\.\d+)?",
    "base64": "(?:#{4})*(?:#{2}==|#{3}=)?".replace("#", "[A-Za-z0-9+/]"),
}


@functools.cache
def format_term(name: str) -> Term:
    return regex_syntax.parse(FORMATS[name])

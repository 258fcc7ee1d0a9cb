"""Keeps the secrets that URLs can hold out of whatever is shown or saved."""

import re

_URL = re.compile(r"(?<![\w+.-])([\w+.-]+):/{1,2}([^\s'\"<>]+)")
#: Before their @ stands the name of a login or a container. Elsewhere, that is the place of a token.
_NAMING = {"abfs", "abfss", "az", "adl", "oci", "ftp", "sftp", "ssh", "smb", "hdfs", "webhdfs"}
_WEB = ("http", "https")
_SERVER = re.compile(r"([\w-]+(\.[\w-]+)+|localhost|\[[\da-f:.]+])(:\d{1,5})?", re.IGNORECASE)


def without_secrets(url: str) -> str:
    """The URL without its password, token or query. Any other text stays as it is.

    A URL parser does not serve: it takes a secret with a / or a # in it for a host and a path.
    """
    protocol, separator, rest = url.partition("://")
    if not (separator and re.fullmatch(r"[\w+.:-]+", protocol)):
        return url
    is_web = protocol.lower() in _WEB
    first = rest.partition("/")[0]
    if "@" in first:
        is_secret = protocol.lower() not in _NAMING or bool(re.search("[:?]", first.rpartition("@")[0]))
    else:  # an @ further on is part of the path, if what comes first can be a server or a bucket
        is_secret = (is_web or bool(re.search("[:?]", first))) and not _SERVER.fullmatch(first)
    if is_secret:
        before, _, rest = rest.rpartition("@")
        rest = "" if re.search("[?#]", before) else rest  # that @ may lie in a query
    return f"{protocol}://{re.split('[?#]' if is_web else '[?]', rest)[0]}"


def redacted(text: str) -> str:
    """The text without the secrets of its URLs, also of those whose // a path has made one /."""

    def clean(found: re.Match[str]) -> str:
        url = f"{found[1]}://{found[2]}"
        is_url = "://" in found[0] or found[1].lower() in (*_WEB, *_NAMING, "s3")
        return without_secrets(url) if is_url and without_secrets(url) != url else found[0]

    return _URL.sub(clean, text)

"""URLs that refer to their secrets as `${VARIABLE}` of the environment."""

import os
import re
from pathlib import Path
from typing import TYPE_CHECKING

from oddmill.errors import SettingsError

if TYPE_CHECKING:
    import sqlalchemy as sa

_VARIABLE = re.compile(r"\$\{(\w+)\}")
_PORT = re.compile(r":\$\{\w+\}/")
_SECRET_OPTION = re.compile(r"pass|pwd|secret|token|key$|odbc_connect|credentials$", re.IGNORECASE)


def expand_env_vars(text: str) -> str:
    """Substitute each `${VARIABLE}` in `text`. Raises `SettingsError` if one is not set."""
    for name in _VARIABLE.findall(text):
        if name not in os.environ:
            raise SettingsError(
                f"the environment variable {name} is not set", code="missing_environment_variable"
            )
    return _VARIABLE.sub(lambda match: os.environ[match[1]], text)


def extract_secrets(source: str, setting: str = "data.source") -> tuple[str, dict[str, str]]:
    """Return the URL `source` with `${VARIABLE}` in place of each secret, and their values.

    Raises:
        SettingsError: The URL is invalid. The message calls it `setting`.
    """
    if _VARIABLE.fullmatch(source):
        return source, {}
    port = _PORT.search(source)
    url = _parse_url(_PORT.sub(":1/", source), setting)
    secrets: dict[str, str] = {}

    def replace_secret(name: str, value: str) -> str:
        if _VARIABLE.fullmatch(value):
            return value
        variable = "ODDMILL_DB_" + re.sub(r"\W", "_", name).upper()
        secrets[variable] = value
        return f"${{{variable}}}"

    if url.password:
        url = url.set(password=replace_secret("password", url.password))
    secret_options = {
        key: replace_secret(key, str(value))
        for key, value in url.query.items()
        if _SECRET_OPTION.search(key)
    }
    url = url.update_query_dict(secret_options)
    if url.get_backend_name() == "sqlite" and url.database:
        url = url.set(database=str(Path(url.database).resolve()))
    text = re.sub(r"%24%7B(\w+)%7D", r"${\1}", url.render_as_string(False))
    return text.replace(":1/", port[0], 1) if port else text, secrets


def resolve_url(source: str, setting: str = "data.source") -> sa.URL:
    """Parse the URL `source` and then expand its variables, so that passwords need no escaping.

    Raises:
        SettingsError: A variable is not set, or the URL, which the message calls `setting`, is
            invalid.
    """
    if _VARIABLE.fullmatch(source):
        return _parse_url(expand_env_vars(source), setting)
    url = _parse_url(_PORT.sub(lambda port: expand_env_vars(port[0]), source), setting)
    parts = {part: getattr(url, part) for part in ("username", "password", "host", "database")}
    url = url.set(**{part: expand_env_vars(value) for part, value in parts.items() if value})  # type: ignore[arg-type]
    return url.update_query_dict(
        {key: expand_env_vars(value) for key, value in url.query.items() if isinstance(value, str)}
    )


def _parse_url(source: str, setting: str) -> sa.URL:
    import sqlalchemy as sa

    try:
        return sa.make_url(source)
    except sa.exc.ArgumentError, ValueError:
        raise SettingsError(
            f"{setting} is not a valid SQLAlchemy URL", code="invalid_setting"
        ) from None

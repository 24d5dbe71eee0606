"""From environment variables to a mode."""

import os

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Mapping


CONFIG_PATH = "PROF_CONFIG_PATH"
USE_DAEMON = "MSMONITOR_USE_DAEMON"
OLD_USE_DAEMON = "KINETO_USE_DAEMON"
SWITCHES = (CONFIG_PATH, USE_DAEMON, OLD_USE_DAEMON)
DISABLE = "STEPSCOPE_DISABLE"
STEP = "STEPSCOPE_STEP"
ROLE = "STEPSCOPE_ROLE"
ALERT_URL = "STEPSCOPE_ALERT_URL"
MIRROR = "STEPSCOPE_MIRROR"
DEPRECATION = f"{OLD_USE_DAEMON} is deprecated. Set {USE_DAEMON}=1 instead."


class Mode:
    """File mode with its control folder, or daemon mode where `folder` is None."""

    def __init__(self, folder: str | None) -> None:
        # Resolved once, since the job may change folder.
        self.cwd = os.getcwd()
        self.folder = None if folder is None else os.path.abspath(os.path.expanduser(folder))


# Set at start-up, if the environment asks for a mode.
armed: Mode | None = None


def disabled(environ: "Mapping[str, str]") -> bool:
    return environ.get(DISABLE, "").strip().lower() not in ("", "0", "false", "no", "off")


def read_mode(environ: "Mapping[str, str]") -> tuple[Mode | None, list[str]]:
    """Returns the mode that the variables ask for, if any, and what is wrong with them."""
    if disabled(environ):
        return None, []
    complaints = []
    if environ.get(OLD_USE_DAEMON):
        complaints.append(DEPRECATION)
    if folder := environ.get(CONFIG_PATH, "").strip():
        if "://" in folder:
            hint = f"Name a local folder, and the URL in {MIRROR}. The job runs unprofiled."
            return None, [*complaints, f"{CONFIG_PATH} is a URL. {hint}"]
        return Mode(folder), complaints
    name = USE_DAEMON if environ.get(USE_DAEMON) else OLD_USE_DAEMON
    value = environ.get(name, "").strip()
    if value == "1":
        return Mode(None), complaints
    if value not in ("", "0"):
        complaints.append(f"{name} is {value!r}, expected 1 or 0. The job runs unprofiled.")
    return None, complaints


def why_not_a_web_address(url: str) -> str | None:
    """Says why an address cannot be used.

    The words never have the address, which holds a secret.
    """
    scheme, _, rest = url.partition("://")
    if scheme.lower() not in ("http", "https") or not rest.strip("/"):
        return "does not begin with https:// or http://"
    is_plain = url.isascii() and url.isprintable() and " " not in url
    return None if is_plain else "has a space or another character that no URL may have"


def receiver_id(address: str) -> str:
    """Makes a short hash of an address. It is too short to confirm a guess of the address."""
    import hashlib

    return hashlib.sha256(address.strip().encode(errors="replace")).hexdigest()[:6]


def unarmed(environ: "Mapping[str, str]") -> dict[str, str]:
    """Returns the environment for a helper process, in which neither we nor torch_npu
    should wake.
    """
    return {name: value for name, value in environ.items() if name not in SWITCHES}


hides_kineto_daemon = False


class KinetoDaemonHidden:
    """Keeps torch's own Kineto from the daemon, so that one request gives one trace.

    torch looks at KINETO_USE_DAEMON while it is imported, and Kineto when it is first used. We hide
    the variable at those moments only, since the job's children must still inherit it.
    """

    def __enter__(self) -> None:
        self._value = os.environ.pop(OLD_USE_DAEMON, None) if hides_kineto_daemon else None

    def __exit__(self, *_: object) -> None:
        if self._value is not None:
            os.environ[OLD_USE_DAEMON] = self._value

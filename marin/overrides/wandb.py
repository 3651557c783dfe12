"""How Marin starts a W&B run: offline unless the user is logged in, and without W&B's own look-ups.

The `x_` settings and the check for a login are W&B's internals, so pyproject.toml caps its version.
"""

import logging
import os
from pathlib import Path
from typing import Any

# Read when W&B's service process starts. Its error reports go to a third party, even from offline runs.
os.environ.setdefault("WANDB_ERROR_REPORTING", "false")

import wandb
from wandb.sdk import wandb_setup
from wandb.sdk.lib import wbauth

logger = logging.getLogger(__name__)

_SETTINGS: dict[str, Any] = {
    # The system monitor asks a cloud metadata address which machine it is on.
    "x_disable_stats": True,
    "x_disable_machine_info": True,
    "x_stats_coreweave_metadata_base_url": "http://127.0.0.1:9",
    # The store's records hold the code's version, and the step's log its output.
    "x_disable_meta": True,
    "x_save_requirements": False,
    "disable_git": True,
    "console": "off",
    "silent": True,
    "symlink": False,
    "x_transaction_log_flush_interval": 1.0,  # what a killed offline run can lose
    "reinit": "create_new",
}


def start_run(mode: str, folder: Path, timeout: float, **identity: Any) -> wandb.Run:
    """Start or resume a run. If the server does not answer within `timeout`, log offline for a later `wandb sync`."""
    settings = wandb.Settings(**_SETTINGS, init_timeout=timeout, finish_timeout=timeout)
    if mode == "online" or (mode == "auto" and _wants_online()):
        try:
            return wandb.init(mode="online", resume="allow", dir=folder, settings=settings, **identity)
        except wandb.Error:
            logger.warning("W&B cannot be reached, so this attempt logs offline, in %s.", folder, exc_info=True)
            wandb.teardown()  # its service would go on holding the run's id
    return wandb.init(mode="offline", dir=folder, settings=settings, **identity)


def _wants_online() -> bool:
    settings = wandb_setup.singleton().settings
    if settings.mode in ("offline", "dryrun"):  # WANDB_MODE, or `wandb offline`
        return False
    return wbauth.authenticate_session(host=settings.base_url, source="marin", prompt=False) is not None

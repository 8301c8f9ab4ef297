"""Takes an error from a V1 worker to the trainer. verl's worker only logs it, and training would go on.

The error travels as a tag in TransferQueue, which the trainer polls while it waits for episodes.
"""

from typing import Any

from rollgym.errors import InputError, Refused, RollgymError, ServerError, Unavailable

_PARTITION, _KEY = "rollgym", "error"
_KINDS = {kind.__name__: kind for kind in (InputError, Refused, ServerError, Unavailable)}


async def send_error(error: Exception) -> None:
    import transfer_queue

    kind = next((name for name, kind in _KINDS.items() if isinstance(error, kind)), "")
    message = str(error)
    if not isinstance(error, RollgymError):
        message = f"{type(error).__name__}: {error} (the agent loop worker logged the traceback)"
    await transfer_queue.async_kv_put(
        key=_KEY, partition_id=_PARTITION, tag={"kind": kind, "message": message}
    )


def raise_sent_error() -> None:
    if tag := _sent():
        raise _KINDS.get(tag["kind"], RollgymError)(tag["message"])


def forget_sent_error() -> None:
    """An asynchronous trainer's checkpoint holds the whole queue, and so perhaps an earlier run's error."""
    import transfer_queue

    if _sent():
        transfer_queue.kv_clear(keys=[_KEY], partition_id=_PARTITION)


def _sent() -> Any:
    import transfer_queue

    return (transfer_queue.kv_list(_PARTITION) or {}).get(_PARTITION, {}).get(_KEY)

"""Clean shutdown on termination signals."""

import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress

_SIGNALS = [getattr(signal, name) for name in ("SIGTERM", "SIGHUP", "SIGBREAK") if hasattr(signal, name)]


@contextmanager
def unwind_on_termination() -> Iterator[None]:
    """On SIGTERM or SIGHUP, unwind the stack as Ctrl-C does, and then let the signal end the process.

    A signal that the program handles or ignores is unaffected. Outside the main thread this has no effect.
    """
    is_main_thread = threading.current_thread() is threading.main_thread()
    handled_signals = [x for x in _SIGNALS if is_main_thread and signal.getsignal(x) == signal.SIG_DFL]
    received_signal: int | None = None

    def handle_signal(number: int, _: object) -> None:
        nonlocal received_signal
        if received_signal is None:  # a repeat, as `timeout` sends, must not interrupt the cleanup
            received_signal = number
            raise SystemExit(128 + number)

    try:
        for number in handled_signals:
            signal.signal(number, handle_signal)
        yield
    finally:
        for number in handled_signals:
            if signal.getsignal(number) is handle_signal:
                signal.signal(number, signal.SIG_DFL)
        if received_signal is not None:
            with suppress(AttributeError, OSError, ValueError):  # stdout may be None or closed
                sys.stdout.flush()
            signal.raise_signal(received_signal)

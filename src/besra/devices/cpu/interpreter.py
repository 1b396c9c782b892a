"""The kernels that interpret a command buffer.

The calling thread runs a stage's first task, and posts each other task to a worker's mailbox. A thread claims
a task by atomic exchange, and the caller reclaims any that are unclaimed when its own is done. So a worker
that is asleep, descheduled or absent causes no delay.
"""

from besra.devices.cpu.command_buffer import ARGUMENTS, LENGTH, SKIP_IF_EQUAL, TICKS
from besra.jit import I64Ptr, Int, Pointer, Variable, i32, i64, intrinsics, kernel
from besra.jit.control import else_, loop, when, while_
from besra.jit.intrinsics import int_to_pointer, load_acquire, store_release, where

MAILBOX_WORDS = 16  # two cache lines, which x86 fetches as a pair
_TASK, _DONE = 0, 1
_BUSY = 0  # the only field of mailbox 0, which is the caller's: whether a program is running

_MAX_IDLE_SPINS = 20_000  # 0.2 to 1 ms: long enough to span the gap between two frames of a busy loop


@kernel
def run_stages(commands: I64Ptr, address: Int, first: Int, stop: Int, mailboxes: I64Ptr, timed: bool) -> None:
    """Run stages [first, stop) of `commands`, whose address is `address`."""
    store_release(mailboxes + _BUSY, 1)
    for index in loop(first, stop):
        stage = commands + commands[index]
        for worker in loop(1, stage[0]):
            mailbox = mailboxes + worker * MAILBOX_WORDS
            mailbox[_DONE] = 0
            store_release(mailbox + _TASK, address + 8 * stage[1 + worker])
        _run_task(commands + stage[1], timed)
        for worker in loop(1, stage[0]):
            mailbox = mailboxes + worker * MAILBOX_WORDS
            _claim_task(mailbox, timed)
            with while_(lambda: load_acquire(mailbox + _DONE) == 0):
                intrinsics.pause()
    store_release(mailboxes + _BUSY, 0)


@kernel
def poll_mailbox(mailboxes: I64Ptr, worker: Int) -> None:
    """Run the tasks posted to `worker`'s mailbox, until no program has run for `_MAX_IDLE_SPINS` spins."""
    mailbox, idle_spins = mailboxes + worker * MAILBOX_WORDS, Variable(0)
    with while_(lambda: idle_spins < _MAX_IDLE_SPINS):
        with when(load_acquire(mailbox + _TASK) != 0):
            _claim_task(mailbox, timed=False)
            idle_spins.set(0)
        with else_():
            intrinsics.pause()
            idle_spins += where(load_acquire(mailboxes + _BUSY) == 0, 1, 0)


def _claim_task(mailbox: Pointer, timed: bool) -> None:
    with when(load_acquire(mailbox + _TASK) != 0):
        task = intrinsics.atomic_exchange(mailbox + _TASK, 0)
        with when(task != 0):
            _run_task(int_to_pointer(i64, task), timed)
            store_release(mailbox + _DONE, 1)


def _run_task(task: Pointer, timed: bool) -> None:
    float_mode, offset = intrinsics.flush_denormals(task[0] != 0), Variable(1)
    with while_(lambda: task[offset] != 0):
        record = task + offset
        start = intrinsics.read_cycle_counter() if timed else 0
        is_enabled = Variable(record[SKIP_IF_EQUAL] == 0)
        with when(~is_enabled):
            left, right = (int_to_pointer(i32, record[SKIP_IF_EQUAL + i])[0] for i in (0, 1))
            is_enabled.set(left != right)
        with when(is_enabled):
            intrinsics.call_kernel(record[0], record + ARGUMENTS)
        if timed:
            record[TICKS] = intrinsics.read_cycle_counter() - start
        offset += record[LENGTH]
    intrinsics.restore_float_mode(float_mode)

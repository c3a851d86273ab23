"""`await` and `async with`, neither of which may hold up the event loop."""

import asyncio
import threading

import pytest

import vppacc as vpp
from tests.runtime.kit import PATIENCE_S, Caller, identity, nothing, numbers


def raising(error):
    raise error


def blocked(acc):
    """A running call that only the loop can end, and the event by which it does."""
    began, may_end = threading.Event(), threading.Event()
    future = acc.submit(lambda: began.set() or may_end.wait(PATIENCE_S))
    assert began.wait(PATIENCE_S)
    return future, may_end


def test_futures_are_awaited_singly_and_gathered(device):
    async def main():
        async with Caller(device) as acc:
            future = acc.submit(identity, numbers(2))
            assert (await future).tolist() == (await future).tolist() == [0, 1]
            assert await asyncio.gather(*(acc.submit(identity, n) for n in range(3))) == [0, 1, 2]
            with pytest.raises(KeyError):
                await acc.submit(raising, KeyError())
        with pytest.raises(vpp.UsageError, match="closed"):
            await acc.__aenter__()

    asyncio.run(main())


def test_the_loop_goes_on_during_an_await_and_during_the_close():
    async def main():
        loop = asyncio.get_running_loop()
        async with Caller() as acc:
            first, may_end = blocked(acc)
            loop.call_later(0.01, may_end.set)
            assert await first
            last, may_end = blocked(acc)
            loop.call_later(0.01, may_end.set)
        assert last.result(0)

    asyncio.run(main())


def test_a_timeout_cancels_a_call_that_has_not_begun(caplog):
    async def main(acc):
        running, may_end = blocked(acc)
        waiting = acc.submit(nothing)
        for future in (waiting, running):
            with pytest.raises(TimeoutError):
                await asyncio.wait_for(future, 0.01)
        with pytest.raises(asyncio.CancelledError):
            await waiting
        return running, may_end

    with Caller(ncu=1) as acc:
        running, may_end = asyncio.run(main(acc))
        may_end.set()  # so the call ends after its loop has closed
    assert running.result() and not caplog.records


def test_a_kernels_stop_iteration_ends_the_wait():
    async def main():
        async with Caller() as acc:
            await acc.submit(raising, StopIteration())

    with pytest.raises(RuntimeError, match="StopIteration"):
        asyncio.run(main())


@pytest.mark.parametrize("in_the_close", [False, True])
def test_a_cancelled_block_cancels_the_rest_and_closes(in_the_close):
    async def main():
        with pytest.raises(TimeoutError):
            async with Caller(ncu=1) as acc, asyncio.timeout(None if in_the_close else 0.01):
                running, may_end = blocked(acc)
                waiting = acc.submit(nothing)
                waiting.add_done_callback(lambda _: may_end.set())
                if in_the_close:
                    async with asyncio.timeout(0.01):
                        await acc.__aexit__(None, None, None)
                await asyncio.sleep(PATIENCE_S)
        assert running.result(0) and waiting.cancelled()

    asyncio.run(main())


def test_the_close_raises_the_runs_failure():
    async def main():
        async with Caller() as acc:
            acc.send_each([1], lambda _: acc.compute(raising, KeyError("lost")))
            acc.receive_all()

    with pytest.raises(KeyError, match="lost"):
        asyncio.run(main())


def test_a_kernel_cannot_await_its_own_accelerator():
    async def awaiting():
        await acc.submit(nothing)

    with Caller(ncu=1) as acc, pytest.raises(vpp.UsageError, match="its own accelerator"):
        acc.submit(lambda: asyncio.run(awaiting())).result()

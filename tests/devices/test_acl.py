"""The binding to AscendCL and its stream, against the stand-in library."""

import ctypes
import pickle
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from meshwright.devices.ascend import abi, messages
from meshwright.devices.ascend.acl import Acl, AclError
from meshwright.devices.ascend.stream import AscendStream
from meshwright.errors import DeviceError
from tests.devices.ascendcl import StandIn
from tests.launch.helpers import eventually


def failure(function, *args):
    with pytest.raises(AclError) as caught:
        function(*args)
    return caught.value


def test_a_missing_library_says_where_it_looked(machine):
    machine.set(ASCEND_HOME_PATH="/opt/cann")
    with pytest.raises(
        DeviceError, match=r"not found in /opt/cann/lib64, .*toolkit/latest/lib64.*set_env.sh"
    ):
        Acl.load()
    (machine.lib / "libascendcl.so").write_text("not a library")
    with pytest.raises(DeviceError, match=r"libascendcl.so: .*set_env.sh"):
        Acl.load()


def test_many_threads_and_bindings_initialise_once(stand_in):
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda _: Acl.load(stand_in.path).initialise(), range(32)))
    stand_in.acl.finalise()
    stand_in.acl.finalise()
    assert (stand_in.count("inits"), stand_in.count("finalizes")) == (1, 1)


def test_a_runtime_that_another_started_is_accepted_and_left_running(stand_in):
    stand_in.library.aclInit(None)
    stand_in.acl.initialise()
    stand_in.acl.finalise()
    assert (stand_in.acl.device_count(), stand_in.count("finalizes")) == (2, 0)


def test_a_failed_start_can_be_tried_again(stand_in):
    stand_in.fault("aclInit=507899")
    assert failure(stand_in.acl.initialise).code == 507899
    stand_in.fault("")
    stand_in.acl.initialise()
    assert stand_in.acl.soc_name() == "Ascend910B3"


def test_an_error_has_the_code_its_name_its_meaning_and_canns_message(npu):
    error = failure(npu.acl.allocate, 1 << 40)
    assert (error.call, error.code, error.name) == ("aclrtMalloc", 207001, "ACL_ERROR_RT_MEMORY_ALLOCATION")
    assert str(error).startswith(
        "aclrtMalloc gave error 207001 (ACL_ERROR_RT_MEMORY_ALLOCATION): Out of memory."
    )
    assert error.message.startswith("EE9999") and error.message in str(error)
    assert str(pickle.loads(pickle.dumps(error))) == str(error)
    npu.fault("aclrtMalloc=599999")
    assert "599999 (unknown)" in str(failure(npu.acl.allocate, 1))


@pytest.mark.parametrize("mode", ["", "stale"])
def test_a_message_is_never_an_earlier_failures(npu, mode):
    npu.fault(mode)
    npu.library.standin_leave_message(b"EE1001: nobody read this\n")
    first, second = failure(npu.acl.allocate, 0), failure(npu.acl.destroy_stream, 0)
    assert first.message.endswith("allocate failed") and second.message.endswith("aclrtDestroyStream failed")
    assert "\n" not in first.message + second.message
    npu.fault(f"{mode},mute")
    assert failure(npu.acl.allocate, 0).message is None


def test_each_thread_gets_its_own_message(npu):
    calls = {"aclrtGetDevice": npu.acl.current_device, "aclrtCreateStream": npu.acl.create_stream}
    with ThreadPoolExecutor(4) as pool:
        errors = list(pool.map(failure, list(calls.values()) * 100))
    assert all(e.code == 107002 and e.message.endswith(f" {e.call} failed") for e in errors)
    assert all("\n" not in error.message for error in errors)


def test_canns_filler_is_no_message(npu):
    npu.library.standin_leave_message(b"E19999: Unknown error occurred. Please check the log.")
    assert messages.read_new(npu.library) is None


def test_memory_goes_there_and_back(npu):
    acl, data = npu.acl, bytes(range(256))
    host, device = acl.allocate_host(256), acl.allocate(256)
    assert acl.memory() == ((60 << 30) - 256, 60 << 30)
    host.view()[:] = data
    acl.copy(device.data_ptr(), host.data_ptr(), 256, abi.CopyKind.HOST_TO_DEVICE)
    host.view()[:] = bytes(256)
    acl.copy(host.data_ptr(), device.data_ptr(), 256, abi.CopyKind.DEVICE_TO_HOST)
    assert host.view() == data
    assert (
        failure(acl.copy, host.data_ptr(), device.data_ptr(), 256, abi.CopyKind.HOST_TO_DEVICE).code == 100000
    )
    acl.free(host)
    acl.free(device)
    with pytest.raises(DeviceError, match="freed already"):
        acl.free(device)
    assert npu.leaks() == {}


def test_events_time_a_stream(npu):
    acl, stream = npu.acl, npu.acl.create_stream()
    start, end = acl.create_event(), acl.create_event()
    assert failure(acl.seconds_between, start, end).code == 107006
    acl.record_event(start, stream)
    acl.synchronize_event(start)
    time.sleep(0.01)
    acl.record_event(end, stream)
    acl.synchronize_stream(stream)
    assert acl.seconds_between(start, end) > 0
    assert failure(acl.seconds_between, end, start).code == 107007


def test_the_documented_refusals(npu):
    acl, stream = npu.acl, npu.acl.create_stream()
    assert failure(acl.opened(2).__enter__).code == 107001
    assert failure(acl.launch_callback, abi.Callback(print), 0, stream).code == 107015
    assert failure(acl.process_report, 500).code == 107012
    assert failure(acl.process_report, 0).code == 100000
    with acl.opened(1):
        assert failure(acl.synchronize_stream, stream).code == 107003


@pytest.mark.parametrize("mode", ["", "old-idle"])
def test_the_report_thread_outlasts_idle_polls_and_leaves_nothing(npu, mode):
    npu.fault(mode)
    threads = []
    with AscendStream(npu.acl) as stream:
        eventually(lambda: npu.count("polls") >= 2, "an idle poll")
        stream.allocate(8, on_host=True)
        stream.record()
        stream.callback(lambda: threads.append(threading.current_thread()))
    assert npu.count("timeout") == 500
    assert threads[0].name == "meshwright-reports" and not threads[0].is_alive()
    assert npu.leaks() == {}


def test_a_refused_subscription_leaves_nothing(npu):
    npu.fault("aclrtSubscribeReport=207005")
    threads = set(threading.enumerate())  # other tests' may end meanwhile
    assert failure(AscendStream, npu.acl).code == 207005
    assert (npu.leaks(), set(threading.enumerate()) - threads, npu.count("polls")) == ({}, set(), 0)


@pytest.mark.parametrize("on_event", [False, True])
def test_a_report_thread_that_cannot_poll_neither_spins_nor_hangs_the_caller(npu, on_event):
    npu.fault("aclrtProcessReport=507000")
    with (
        pytest.raises(AclError, match="aclrtProcessReport gave error 507000"),
        AscendStream(npu.acl) as stream,
    ):
        stream.callback(print)
        (stream.record() if on_event else stream).synchronize()
    assert npu.count("polls") == 10


def test_a_fault_on_the_device_reaches_the_caller_and_leaves_nothing(npu):
    npu.fault("task=507013")
    with pytest.raises(AclError, match="DMA"), AscendStream(npu.acl) as stream:
        stream.copy(stream.allocate(8, on_host=False), stream.allocate(8, on_host=True))
    assert npu.leaks() == {}


def test_a_fault_on_the_device_ends_the_wait_for_an_event(npu):
    npu.fault("task=507013")
    with pytest.raises(AclError, match="DMA"), AscendStream(npu.acl) as stream:
        stream.copy(stream.allocate(8, on_host=False), stream.allocate(8, on_host=True))
        stream.callback(print)
        stream.record().synchronize()
    assert npu.leaks() == {}


def test_events_are_given_back(npu):
    with AscendStream(npu.acl) as stream:
        for _ in range(100):  # the stand-in has 64
            event = stream.record()
            stream.synchronize()
        assert event.reached()


def test_events_that_another_stream_awaited_are_given_back(npu):
    with AscendStream(npu.acl) as first, AscendStream(npu.acl) as second:
        for _ in range(100):
            second.wait(first.record())
            second.synchronize()
            first.synchronize()
        assert npu.count("events") == 0


def test_an_event_survives_a_synchronize_while_it_is_being_recorded(npu, monkeypatch):
    record = npu.acl.record_event
    with AscendStream(npu.acl) as stream:
        monkeypatch.setattr(npu.acl, "record_event", lambda *args: (stream.synchronize(), record(*args)))
        event = stream.record()
        assert npu.count("events") == 1
        event.synchronize()


def test_a_stream_works_from_a_thread_of_another_device(npu):
    def use(stream):
        with npu.acl.opened(1):
            stream.synchronize()
            return npu.acl.current_device()

    with AscendStream(npu.acl) as stream, ThreadPoolExecutor(1) as pool:
        assert pool.submit(use, stream).result() == 1


def test_an_older_toolkit_has_streams_too(tmp_path, monkeypatch):
    acl, called = StandIn(tmp_path, monkeypatch, "-DOLD").acl, []
    acl.initialise()
    with acl.opened(0), AscendStream(acl) as stream:
        stream.callback(lambda: called.append(1))
    assert (called, acl.total_memory(0)) == ([1], None)


def test_a_library_without_a_function_says_so():
    with pytest.raises(DeviceError, match="has no aclInit"):
        Acl(ctypes.CDLL(None)).initialise()

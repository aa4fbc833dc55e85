"""Loads the hipDNN plugin and calls it as hipDNN does. Its ROCm is the test double."""

import ctypes
import functools
import shutil
from ctypes import POINTER, byref, c_char_p, c_int, c_int64, c_size_t, c_uint32, c_void_p

import numpy as np

from wire_graphs import engine_config, engine_of_details, to_wire

BAD_PARAM, INVALID_VALUE, NOT_APPLICABLE = 1, 2, 5
LOGGER = ctypes.CFUNCTYPE(None, c_int, c_char_p)


class Data(ctypes.Structure):
    _fields_ = (("pointer", c_char_p), ("size", c_size_t))


class DeviceBuffer(ctypes.Structure):
    _fields_ = (("uid", c_int64), ("pointer", c_void_p))


class PluginError(Exception):
    pass


def data_of(raw):
    return byref(Data(raw, len(raw)))


def engine_id(name):
    digest = functools.reduce(
        lambda h, byte: (h ^ byte) * 0x100000001B3 % 2**64, name.encode(), 0xCBF29CE484222325
    )
    return c_int64(digest).value


class Plugin:
    def __init__(self, file, folder):
        """A copy of the file has verdicts of its own."""
        self.library = ctypes.CDLL(shutil.copy(file, folder))
        self.messages = []
        self._logger = LOGGER(lambda _, text: self.messages.append(text.decode()))
        self.call("hipdnnPluginSetLoggingCallback", self._logger)
        self.engine = self.get(c_int64, "GetAllEngineIds", after=(1, byref(c_uint32())))

    def call(self, name, *arguments):
        name = name if name.startswith("hipdnn") else f"hipdnnEnginePlugin{name}"
        if status := getattr(self.library, name)(*arguments):
            self.library.hipdnnPluginGetLastErrorString(byref(text := c_char_p()))
            raise PluginError(status, text.value.decode())

    def get(self, kind, name, *arguments, after=()):
        self.call(name, *arguments, byref(result := kind()), *after)
        return result.value


class Session:
    """A handle. It stands in for a Target of graph_oracle."""

    device = "hip"
    engine = "hipblaslt"

    def __init__(self, plugin, stream=None):
        self.plugin = plugin
        self.handle = c_void_p(plugin.get(c_void_p, "Create"))
        plugin.call("SetStream", self.handle, stream)

    def put(self, array):
        room = np.empty(array.nbytes + 64, np.uint8)
        aligned = room[-room.ctypes.data % 64 :][: array.nbytes]
        aligned[...] = array
        return aligned

    def applicable(self, wire):
        asked = ("GetApplicableEngineIds", self.handle, data_of(wire))
        ids = (c_int64 * self.plugin.get(c_uint32, *asked, None, 0))()
        assert self.plugin.get(c_uint32, *asked, ids, len(ids)) == len(ids)
        return list(ids)

    def build(self, graph):
        return Context(self, to_wire(graph))

    def close(self):
        self.plugin.call("Destroy", self.handle)


class Context:
    engine = Session.engine
    steps = ()

    def __init__(self, session, wire):
        plugin, handle = self._plugin, self._handle = session.plugin, session.handle
        self._context = None
        [engine] = session.applicable(wire)
        plugin.call(
            "GetEngineDetails", handle, c_int64(engine), data_of(wire), byref(details := Data())
        )
        address = ctypes.cast(byref(details), POINTER(c_void_p))[0]
        assert engine_of_details(ctypes.string_at(address, details.size)) == engine
        plugin.call("DestroyEngineDetails", handle, byref(details))
        assert (details.pointer, details.size) == (None, 0)

        scratch = ctypes.create_string_buffer(wire, len(wire))
        described = (
            handle,
            data_of(engine_config(engine)),
            byref(Data(ctypes.cast(scratch, c_char_p), len(wire))),
        )
        self.workspace_size = plugin.get(c_size_t, "GetWorkspaceSize", *described)
        self._context = c_void_p(plugin.get(c_void_p, "CreateExecutionContext", *described))
        ctypes.memset(scratch, 0xFF, len(wire))
        assert self.workspace_size == plugin.get(
            c_size_t, "GetWorkspaceSizeFromExecutionContext", handle, self._context
        )

    def execute(self, buffers, session=None):
        workspace = np.full(self.workspace_size + 64, 0xA5, np.uint8)
        pairs = (DeviceBuffer * len(buffers))(
            *((uid, each.ctypes.data) for uid, each in buffers.items())
        )
        handle = self._handle if session is None else session.handle
        self._plugin.call(
            "ExecuteOpGraph",
            handle,
            self._context,
            c_void_p(workspace.ctypes.data),
            pairs,
            len(pairs),
        )
        assert (workspace[-64:] == 0xA5).all()

    def __del__(self):
        if self._context is not None:
            self._plugin.call("DestroyExecutionContext", self._handle, self._context)

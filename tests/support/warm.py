"""A Python that has already imported a framework, which takes most of a short test's time.

`python warm.py serve SOCKET MODULES` waits. `python warm.py SOCKET SCRIPT ARGS` has it fork a process that takes over
the caller's streams, folder and environment, and runs the script as Python would. Tests of launching use a real Python.
"""

import json
import os
import socket
import sys


def serve(address, *modules):
    import gc
    import signal

    for module in modules:
        __import__(module)
    gc.freeze()
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind(address)
        listener.listen()
        print("ready", flush=True)
        while (caller := listener.accept()[0]) and os.fork():
            caller.close()
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    if child := os.fork():
        caller.sendall(str(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])).encode())
        os._exit(0)
    _, streams, _, _ = socket.recv_fds(caller, 1, 3)
    for number, stream in enumerate(streams):
        os.dup2(stream, number)
        os.close(stream)
    with caller, caller.makefile("rb") as request:
        return json.load(request)


def run_script(folder, environment, arguments):
    import importlib
    import signal
    import types

    signal.alarm(280)
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(environment)
    sys.argv, sys.path[:1] = arguments, [folder, *environment["PYTHONPATH"].split(os.pathsep)]
    if "WHYNAN_RUN" in environment:
        sys.modules.pop("sitecustomize", None)
        importlib.import_module("sitecustomize")
    main = sys.modules["__main__"] = types.ModuleType("__main__")
    main.__file__ = os.path.abspath(arguments[0])
    with open(main.__file__, encoding="utf-8") as script:
        code = compile(script.read(), main.__file__, "exec")
    exec(code, vars(main))


def call(address, *arguments):
    with socket.socket(socket.AF_UNIX) as server:
        server.connect(address)
        socket.send_fds(server, [b"."], [0, 1, 2])
        server.sendall(json.dumps([os.getcwd(), dict(os.environ), arguments]).encode())
        server.shutdown(socket.SHUT_WR)
        return int(server.recv(16))


if __name__ == "__main__":
    if sys.argv[1] == "serve":
        run_script(*serve(*sys.argv[2:]))
    else:
        sys.exit(call(*sys.argv[1:]))

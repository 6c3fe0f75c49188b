"""Import an agent's libraries once, and fork for each run: some clients take ten seconds to import.

python fork_server.py serve SOCKET AGENT      runs in the client's environment until standard input closes
python fork_server.py start SOCKET [ARG]...   is equivalent to `python AGENT [ARG]...`
"""

import json
import os
import socket
import sys


def request_fork(address, arguments):
    """Run the agent with `arguments` and this process's output and environment. Return its exit status."""
    with socket.socket(socket.AF_UNIX) as connection:
        connection.connect(address)
        socket.send_fds(connection, [b"."], [1, 2])
        connection.sendall(json.dumps([arguments, dict(os.environ)]).encode() + b"\n")
        return int(connection.recv(16) or 1)


def serve_forks(address, agent_path):
    """Execute the imports of `agent_path`, then fork for each connection to the Unix socket at `address`."""
    import ast
    import gc
    import select
    import signal

    sys.path[0] = os.path.dirname(agent_path)
    with open(agent_path, encoding="utf-8") as file:
        imports = [node for node in ast.parse(file.read()).body if isinstance(node, ast.Import | ast.ImportFrom)]
    exec(compile(ast.Module(imports, []), agent_path, "exec"), {})
    gc.freeze()
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    with socket.create_server(address, family=socket.AF_UNIX) as listener:
        print("ready", flush=True)
        while sys.stdin not in select.select([listener, sys.stdin], [], [])[0]:
            with listener.accept()[0] as connection:
                if os.fork() == 0:
                    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
                    _run_agent(connection, agent_path)


def _run_agent(connection, agent_path):
    """Run `agent_path` in the forked process, send its exit status over `connection`, and exit."""
    import importlib.util
    import runpy
    import threading
    import traceback

    def exit_on_disconnect():
        connection.recv(1)
        os._exit(1)

    status = 1
    try:
        for standard_descriptor, descriptor in enumerate(socket.recv_fds(connection, 1, 2)[1], 1):
            os.dup2(descriptor, standard_descriptor)
        arguments, environment = json.loads(connection.makefile("rb").readline())
        threading.Thread(target=exit_on_disconnect, daemon=True).start()
        os.environ.clear()
        os.environ.update(environment)
        # thinkcheck moves the clock with a `sitecustomize` module, which an interpreter imports only at start-up.
        for directory in environment.get("PYTHONPATH", "").split(os.pathsep):
            if directory not in sys.path and os.path.exists(path := os.path.join(directory, "sitecustomize.py")):
                spec = importlib.util.spec_from_file_location("sitecustomize", path)
                spec.loader.exec_module(importlib.util.module_from_spec(spec))
        sys.argv = [agent_path, *arguments]
        runpy.run_path(agent_path, run_name="__main__")
        status = 0
    except SystemExit as exit_error:
        status = int(bool(exit_error.code))
    except BaseException:
        traceback.print_exc()
    finally:
        sys.stdout.flush()
        sys.stderr.flush()
        connection.sendall(b"%d" % status)
        os._exit(status)


if __name__ == "__main__":
    sys.exit(request_fork(sys.argv[2], sys.argv[3:]) if sys.argv[1] == "start" else serve_forks(*sys.argv[2:]))

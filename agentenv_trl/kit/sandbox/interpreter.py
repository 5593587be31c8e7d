"""Runs a sandbox's Python cells. It is passed as source, and an image's own Python may be old and minimal."""

import sys

sys.path[:] = filter(None, sys.path)  # The model may have left an `ast.py` in the current folder.

import ast  # noqa: E402
import linecache  # noqa: E402
import os  # noqa: E402
import traceback  # noqa: E402


def _interpret(code_from: int, status_to: int) -> None:
    """Run each piece of code as a notebook runs a cell."""
    pid, module = os.getpid(), type(sys)("__main__")
    sys.modules["interpreter"], sys.modules["__main__"] = sys.modules["__main__"], module
    sys.path.insert(0, "")
    os.set_inheritable(code_from, False)
    os.set_inheritable(status_to, False)
    del sys.argv[1:]
    with open(code_from) as requests:
        for number, line in enumerate(requests, 1):
            status = _run_cell(ast.literal_eval(line), f"<call {number}>", vars(module))
            if os.getpid() != pid:  # The code has forked.
                os._exit(status)
            os.write(status_to, bytes([status]))


def _run_cell(code: str, name: str, variables: "dict[str, object]") -> int:
    linecache.cache[name] = len(code), None, code.splitlines(keepends=True), name
    try:
        body = ast.parse(code, name).body
        last = [body.pop()] if body and isinstance(body[-1], ast.Expr) else []
        exec(compile(ast.Module(body, []), name, "exec"), variables)
        exec(compile(ast.Interactive(last), name, "single"), variables)
    except SystemExit as exit_:
        if not (exit_.code is None or isinstance(exit_.code, int)):
            print(exit_.code, file=sys.stderr)
        return int(bool(exit_.code))
    except BaseException as error:
        frames = error.__traceback__
        while frames is not None and frames.tb_frame.f_code.co_filename != name:
            frames = frames.tb_next
        traceback.print_exception(type(error), error, frames)
        return 1
    return 0


if __name__ == "__main__":
    _interpret(*map(int, sys.argv[1:]))

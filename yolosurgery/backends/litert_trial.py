"""A trial run of a .tflite file, as a separate program: LiteRT aborts its process on some damaged files.

Its arguments are the file's path, and then the parent's sys.path. It runs the model on zeros, with the default delegate
and without. An error that LiteRT raises is left for the parent to meet, so only a crash gives another status than 0.
"""

import sys
from contextlib import suppress
from typing import Any


def open_interpreter(litert: Any, content: bytes, threads: int, preserve_tensors: bool = False) -> Any:
    """Return an allocated interpreter for a model. `litert` is the imported `ai_edge_litert.interpreter`.

    With `preserve_tensors`, every tensor can be read after a run. That needs the plain kernels, since the fast ones of
    the default delegate work in memory of their own.
    """
    resolvers = litert.OpResolverType
    interpreter = litert.Interpreter(
        model_content=content,
        num_threads=threads,
        experimental_preserve_all_tensors=preserve_tensors,
        experimental_op_resolver_type=resolvers.BUILTIN_WITHOUT_DEFAULT_DELEGATES
        if preserve_tensors
        else resolvers.AUTO,
    )
    interpreter.allocate_tensors()
    return interpreter


def main() -> None:
    """Load and run the file in both ways."""
    path, *sys.path[:] = sys.argv[1:]
    from ai_edge_litert import interpreter as litert

    with open(path, "rb") as stream:
        content = stream.read()
    for preserve_tensors in (False, True):
        with suppress(Exception):
            interpreter = open_interpreter(litert, content, threads=1, preserve_tensors=preserve_tensors)
            interpreter.get_tensor_details()
            interpreter._get_ops_details()
            interpreter.invoke()


if __name__ == "__main__":
    main()

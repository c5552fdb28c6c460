"""Answers each trace on standard input with a Compiled, or with the reason why there is none."""

import gc
import logging
import os
import pickle
import sys
import warnings

from trainprobe.gpu.compiler.traces import pickled


def serve() -> None:
    questions, answers = os.fdopen(0, "rb"), os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # whatever torch prints must not pass for an answer
    warnings.simplefilter("ignore")
    sys.setrecursionlimit(10_000)
    gpu = pickle.load(questions)
    try:
        from trainprobe.gpu.compiler.inductor import pretence

        pretence.install(gpu)
        from trainprobe.gpu.compiler.inductor.analysis import analyse

        gc.freeze()
        broken = ""
    except Exception as error:
        broken = _reason(error)
    while questions.peek(1):
        trace, settings = pickle.load(questions)
        try:
            answer = broken or analyse(trace, settings)
        except Exception as error:
            answer = _reason(error)
        answers.write(pickled(answer))
        answers.flush()
        gc.collect(0)
    os._exit(0)


def _reason(error: Exception) -> str:
    logging.exception("Inductor failed")
    summary = str(error).strip().partition("\n")[0][:120]
    return f"this torch's compiler could not be run on it ({type(error).__name__}: {summary})"

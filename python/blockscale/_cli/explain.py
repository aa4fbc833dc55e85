import argparse
from pathlib import Path
from typing import Any

from .. import _core
from .._arrays import parse_device
from .._core import Error
from .._graph import Graph
from .output import print_json, printable, size_text

_MOST_BYTES = 16 << 20


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("graph", type=Path, help="a graph's JSON")
    parser.add_argument("--binary", action="store_true", help="it is in hipDNN's binary form")
    parser.add_argument("--device", default="cpu", help="cpu, cuda or cuda:<index>; default: cpu")
    parser.add_argument("--engine", help="force this engine; it is an error if it declines")
    parser.add_argument("--json", action="store_true", help="print JSON in place of the text")


def _answers(graph: Graph, device: str, forced: str | None) -> dict[str, dict[str, Any]]:
    chosen = graph.build(device, forced)
    answers: dict[str, dict[str, Any]] = {}
    for engine in dict.fromkeys([chosen.engine, *_core.engine_names(), *chosen.declined]):
        if engine in chosen.declined:
            answers[engine] = {"answer": "declines", "reason": chosen.declined[engine]}
            continue
        plan = chosen if engine == chosen.engine else graph.build(device, engine)
        answers[engine] = {
            "answer": "takes it" if plan is chosen else "could also take it",
            "steps": plan.steps,
            "workspace_bytes": plan.workspace_size,
        }
    return answers


def run(options: argparse.Namespace) -> None:
    """Show a graph's plans, and why each engine took or declined it."""
    parse_device(options.device)
    with options.graph.open("rb") as stream:
        # One byte past the limit is enough to be refused.
        text = stream.read(_MOST_BYTES + 1)
    try:
        graph = Graph.from_binary(text) if options.binary else Graph.from_json(text)
        answers = _answers(graph, options.device, options.engine)
    except Error as error:
        raise Error(f"{options.graph}: {error}") from None
    if options.json:
        print_json(answers)
        return
    for engine, answer in answers.items():
        if "reason" in answer:
            print(printable(f"{engine} declines: {answer['reason']}"))
            continue
        workspace = size_text(answer["workspace_bytes"])
        print(f"{engine} {answer['answer']}, with a workspace of {workspace}:")
        for number, step in enumerate(answer["steps"], 1):
            print(printable(f"  {number}. {step}"))

"""The `tailrace` command, with a core whose interpreter acts like a GPU."""

from contextlib import ExitStack

from tailrace import cli
from tailrace_engine.worker import launch

UNTIL_EXIT = ExitStack()


class RehearsalCoreFactory(launch.ModelCoreFactory):
    def __call__(self, previous):
        from tests.gpu import interpreter  # only the core's process may import torch

        UNTIL_EXIT.enter_context(interpreter.like_a_gpu())
        return super().__call__(previous)


def main():
    launch.ModelCoreFactory = RehearsalCoreFactory
    cli.main()

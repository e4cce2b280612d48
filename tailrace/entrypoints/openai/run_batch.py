"""`tailrace run-batch`, under the module path that vLLM uses."""

from tailrace.cli import main

if __name__ == "__main__":
    main("run-batch")

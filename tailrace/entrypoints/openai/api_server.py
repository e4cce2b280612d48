"""`tailrace serve`, under the module path that vLLM uses."""

from tailrace.cli import main

if __name__ == "__main__":
    main("serve")

"""The gRPC door."""

import os

# Read when grpc is imported. Its fork handlers stall the start of a core, which only execs.
os.environ.setdefault("GRPC_ENABLE_FORK_SUPPORT", "0")
os.environ.setdefault("GRPC_VERBOSITY", "ERROR")

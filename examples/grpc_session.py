"""Several requests on one gRPC stream, one of them cancelled.

Start the server with --grpc-port 8001.  Usage: python grpc_session.py [HOST:PORT]
"""

import sys
from collections import defaultdict

import grpc

from tailrace_shared.v1.inference_pb2 import SessionRequest
from tailrace_shared.v1.inference_pb2_grpc import InferenceStub


def requests():
    for subject in ("rivers", "mills", "taxes"):
        chat = {"messages": [{"role": "user", "content": f"Say one thing about {subject}."}]}
        yield SessionRequest(tag=subject, generate={"chat": chat, "options": {"max_tokens": 40}})
    yield SessionRequest(tag="taxes", cancel=True)


address = sys.argv[1] if len(sys.argv) > 1 else "127.0.0.1:8001"
texts = defaultdict(str)
with grpc.insecure_channel(address) as channel:
    for message in InferenceStub(channel).Session(requests()):
        for choice in message.response.choices:
            texts[message.tag] += choice.text
            if choice.finish_reason:
                print(f"{message.tag}: {texts[message.tag]} [{choice.finish_reason}]")
        if message.end.code:
            print(f"{message.tag}: {message.end.message}")

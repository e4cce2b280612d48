"""Stream a chat answer with the openai package.  Usage: python sse.py [URL]"""

import sys

from openai import OpenAI

url = sys.argv[1] if len(sys.argv) > 1 else "http://127.0.0.1:8000"
client = OpenAI(base_url=f"{url}/v1", api_key="none")
stream = client.chat.completions.create(
    model=client.models.list().data[0].id,
    messages=[{"role": "user", "content": "What does a water wheel do?"}],
    max_tokens=100,
    stream=True,
)
for chunk in stream:
    [choice] = chunk.choices
    print(choice.delta.content or "", end="", flush=True)
print(f" [{choice.finish_reason}]")

# Keeps a topic of vectors in step with a topic of documents. A deleted document's tombstone passes
# through, so a consumer can delete its vector too.
input:
  topic: documents

request:
  type: embedding
  body:
    input: "{{ value.title }}\n\n{{ value.text }}"
    truncate_prompt_tokens: -1

output:
  topic: documents.embedded
  keep: [id, title]
  fields:
    tokens: "{{ response.usage.prompt_tokens }}"

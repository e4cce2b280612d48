# Adds a category and an urgency to each open support ticket.
input:
  topic: tickets
  filter: value.status == "open"

request:
  type: chat
  body:
    messages:
      - role: system
        content: >-
          Classify the support ticket. Its category is billing (charges, refunds and invoices),
          bug (something is broken), account (logins and passwords) or other.
          It is urgent if the customer cannot work.
      - role: user
        content: "{{ value.subject }}\n\n{{ value.body }}"
    temperature: 0
    max_tokens: 64
  schema:
    properties:
      category: {enum: [billing, bug, account, other]}
      urgent: {type: boolean}
    required: [category, urgent]

output:
  topic: tickets.classified
  keep: all

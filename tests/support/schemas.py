"""Varied JSON schemas whose instances are short."""

import random

LEAVES = [
    {"type": "boolean"},
    {"type": "null"},
    {"type": "integer", "minimum": -5, "maximum": 1200},
    {"type": "string", "maxLength": 6},
    {"type": "string", "pattern": "^[A-F]{2}-[0-9]$"},
    {"type": "string", "format": "date"},
    {"enum": ["é", 3, None, 'a"b']},
    {"$ref": "#/$defs/size"},
]


def closed(**properties):
    """The schema of an object that has all of these properties, and no others."""
    return {
        "type": "object",
        "properties": properties,
        "required": list(properties),
        "additionalProperties": False,
    }


def random_schema(seed):
    generator = random.Random(seed)

    def node(depth):
        match generator.randrange(5) if depth else None:
            case 0:
                return closed(a=node(depth - 1), b=node(depth - 1)) | {"required": ["b"]}
            case 1:
                return {"type": "array", "items": node(depth - 1), "minItems": 1, "maxItems": 3}
            case 2:
                return {"anyOf": [node(depth - 1), node(depth - 1)]}
        return generator.choice(LEAVES)

    return closed(first=node(2), second=node(2)) | {"$defs": {"size": {"enum": ["S", "M"]}}}

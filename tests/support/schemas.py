"""Random JSON schemas, small enough that a random model finishes most of its answers."""

KEYS = ["a", "b", "name", "君", 'q"uote', "back\\slash", "new\nline", "", "</s>", "type", "const"]
CONSTANTS = [None, True, 0, -7, 2.5, 1e-7, "", "é🦊", "<s>", "\x00\x7f", [1, "x"], {"k": []}]
PATTERNS = ["^[a-c]{1,3}$", r"^\d{2}-\w$", "^(on|off)$", '^["\\\\]{2}$', "^[ぁ-ん]{2}$"]


def random_schema(rng):
    definitions = {}
    schema = _schema(rng, 3, definitions)
    return schema | ({"$defs": definitions} if definitions else {})


def _schema(rng, depth, definitions):
    kinds = ["integer", "number", "string", "pattern", "format", "enum", "const", "types"]
    kinds += ["object", "array", "tuple", "map", "anyOf", "oneOf", "allOf", "$ref"] * depth

    def inner():
        return _schema(rng, depth - 1, definitions)

    low = rng.choice([0, 1, -3, 17, -120, 995])
    high = low + rng.choice([2, 7, 110])
    bounds = {
        rng.choice(["minimum", "exclusiveMinimum"]): low,
        rng.choice(["maximum", "exclusiveMaximum"]): high,
    }
    match rng.choice(kinds):
        case "integer":
            multiple = {"multipleOf": 3} if high - low > 3 and rng.random() < 0.4 else {}
            return {"type": "integer", **bounds, **multiple}
        case "number":
            shift = rng.choice([0, 0.5, 0.25, -0.1, 0.99])
            return {"type": "number", **{k: round(v + shift, 2) for k, v in bounds.items()}}
        case "string":
            return {
                "type": "string",
                "minLength": rng.randint(0, 2),
                "maxLength": rng.randint(2, 5),
            }
        case "pattern":
            return {"type": "string", "pattern": rng.choice(PATTERNS)}
        case "format":
            return {"type": "string", "format": rng.choice(["date", "ipv4", "uuid"])}
        case "enum":
            return {"enum": rng.sample(CONSTANTS, 3)}
        case "const":
            return {"const": rng.choice(CONSTANTS)}
        case "types":
            return {"type": ["boolean", "null", "integer"], **bounds}
        case "object":
            keys = rng.sample(KEYS, rng.randint(0, 3))
            required = rng.sample(keys, rng.randint(0, len(keys)))
            fields = {"properties": {key: inner() for key in keys}, "required": required}
            return {"type": "object", **fields, "additionalProperties": False}
        case "map":
            fields = {"patternProperties": {"^[xy]$": inner()}, "additionalProperties": False}
            return {"type": "object", **fields, "minProperties": 1, "maxProperties": 2}
        case "array":
            return {"type": "array", "items": inner(), "minItems": rng.randint(0, 2), "maxItems": 2}
        case "tuple":
            return {"type": "array", "prefixItems": [inner(), inner()], "items": False}
        case "anyOf":
            return {"anyOf": [inner(), inner()]}
        case "oneOf":
            return {"oneOf": [{"type": "null"}, {"type": "array", "items": inner(), "maxItems": 1}]}
        case "allOf":
            return {"allOf": [{"type": "integer", **bounds}, {"minimum": low + 1}]}
    target = inner()
    definitions[name := f"d{len(definitions)}"] = target
    return {"$ref": f"#/$defs/{name}"}
